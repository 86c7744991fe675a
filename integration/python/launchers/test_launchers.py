"""Start-up under real launchers: alone, one inside another, and across hosts."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

MPIS = ["mpich", "intel", "open-mpi"]
STEP = ["srun", "--nodes=1", "--ntasks=1"]
BOTH_NODES = ["salloc", "--nodes=2"]
TOKEN = {"ALLRAIL_TOKEN": "some-long-secret"}
INHERITED = {"RANK": "0", "WORLD_SIZE": "1"}
# Far below the start-up timeout, so a rank that waits for that fails its test.
HANG = 120


def run(*command, **variables):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as launcher:
        try:
            output, errors = launcher.communicate(timeout=HANG)
        except subprocess.TimeoutExpired as hang:
            launcher.terminate()
            try:
                launcher.wait(HANG)
            finally:
                launcher.kill()
            pytest.fail(f"it hangs: {hang.stderr}")
    print(output, errors)
    return subprocess.CompletedProcess(command, launcher.returncode, output, errors)


def check_one_job(result, ranks, hosts=1):
    """Each job prints one line, so ranks that each believe they are alone print several."""
    assert result.returncode == 0
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(line["ranks"], line["wrong"]) for line in lines] == [(ranks, 0)]
    assert f"discover: {hosts} host" in result.stderr


def check_refused(result, *words):
    assert result.returncode != 0 and '"ranks"' not in result.stdout
    for word in words:
        assert word in result.stderr


@pytest.mark.parametrize("name", [*MPIS, "torchrun", "srun", "srun-pmi2"])
def test_a_launcher_alone(name, local, bench):
    check_one_job(run(*local[name], *bench), ranks=3)


@pytest.mark.parametrize("name", [*MPIS, "torchrun"])
def test_a_launcher_inside_a_slurm_step_of_one_task_wins(name, local, bench):
    # The ranks do see the step's variables.
    has_step = ["sh", "-c", '[ "$SLURM_PROCID/$SLURM_STEP_NUM_TASKS" = 0/1 ] && exec "$@"', "sh"]
    check_one_job(run(*STEP, *local[name], *has_step, *bench), ranks=3)


@pytest.mark.parametrize("name", MPIS)
def test_an_mpi_wins_over_an_inherited_rank(name, local, bench):
    has_rank = ["sh", "-c", '[ "$RANK/$WORLD_SIZE" = 0/1 ] && exec "$@"', "sh"]
    check_one_job(run(*local[name], *has_rank, *bench, **INHERITED), ranks=3)


@pytest.mark.parametrize("name", MPIS)
def test_torchrun_inside_an_mpi_wins(name, local, bench):
    one_rank = [*local[name][:-1], "1"]
    check_one_job(run(*one_rank, *local["torchrun"], *bench), ranks=3)


def test_torchrun_jobs_with_adjacent_master_ports_keep_apart(local, bench):
    torchrun, *options = local["torchrun"]
    with ThreadPoolExecutor() as pool:
        ports = [f"--master-port={port}" for port in (29500, 29501)]
        for result in pool.map(lambda port: run(torchrun, port, *options, *bench), ports):
            check_one_job(result, ranks=3)


def test_where_the_innermost_cannot_be_told_the_variables_are_named(local, bench):
    # A task descends from slurmd and not from srun, so both pairs appear in it at once.
    result = run(*local["srun"], *bench, **INHERITED)
    check_refused(result, "RANK=0 WORLD_SIZE=1", "SLURM_PROCID=", "SLURM_STEP_NUM_TASKS=3")


def test_srun_on_two_nodes_needs_only_a_token(bench):
    check_one_job(run("srun", "--nodes=2", "--ntasks=4", *bench, **TOKEN), ranks=4, hosts=2)


def test_srun_on_two_nodes_asks_for_the_token(bench):
    check_refused(run("srun", "--nodes=2", "--ntasks=4", *bench), "set ALLRAIL_TOKEN")


@pytest.mark.parametrize("name", MPIS)
def test_an_mpi_on_two_hosts_says_what_to_set_and_then_works(name, across, bench):
    command = [*BOTH_NODES, *across[name], *bench]
    check_refused(run(*command), "1 of the 2 ranks", "set ALLRAIL_COORDINATOR", "ALLRAIL_TOKEN")
    check_one_job(run(*command, ALLRAIL_COORDINATOR="node1", **TOKEN), ranks=2, hosts=2)
