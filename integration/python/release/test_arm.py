"""The Arm wheel and command under qemu-user, alone and in jobs with x86-64 ranks."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from user import check_bench, run, unpack

AARCH64_ELF = r"\x7fELF\x02\x01\x01\x00" + 8 * r"\x00" + r"\x02\x00\xb7\x00"
MASK = 7 * r"\xff" + r"\x00" + 8 * r"\xff" + r"\xfe\xff\xff\xff"
RULE = f":arm:M::{AARCH64_ELF}:{MASK}:{shutil.which('qemu-aarch64')}:"
FOLDER = "/proc/sys/fs/binfmt_misc"
REGISTER = f'mount -t binfmt_misc none {FOLDER}; printf %s "$0" >{FOLDER}/register; exec "$@"'
# From Linux 6.7 on, a user namespace has rules of its own. So Arm programs can start each other.
EMULATED = ["unshare", "--map-root-user", "--mount", "sh", "-ec", REGISTER, RULE]


@pytest.fixture(scope="module")
def commands(artifact, tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    return [unpack(artifact(f"*-linux-{cpu}.tar.gz"), folder) for cpu in ("x86_64", "aarch64")]


@pytest.fixture(scope="module")
def pythons(artifact, tmp_path_factory):
    """For each processor, the command line of a Python that has the wheel."""

    def install(cpu, version, python):
        folder = tmp_path_factory.mktemp(cpu)
        target = [f"--platform=manylinux_2_28_{cpu}", f"--python-version={version}"]
        pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--target", folder]
        run(*pip, *target, artifact(f"*{cpu}.whl"), "numpy==2.3.*")
        return f"env PYTHONPATH={folder} {python} -S"

    own = "{}.{}".format(*sys.version_info)
    arm = Path(os.environ["QEMU_LD_PREFIX"], "usr/bin/python3.11")
    return [install("x86_64", own, sys.executable), install("aarch64", "3.11", arm)]


def job(launcher, programs, arguments, **variables):
    """Runs one rank of each program, and returns the lines of each."""
    cases = "".join(f"{rank}) exec {own} {arguments};; " for rank, own in enumerate(programs))
    launch = [launcher, "run", f"--ranks={len(programs)}", "sh", "-c"]
    lines = run(*EMULATED, *launch, f"case $ALLRAIL_RANK in {cases}esac", **variables).splitlines()
    own = lambda rank: [line[4:] for line in lines if line.startswith(f"[{rank}] ")]  # noqa: E731
    return [own(rank) for rank in range(len(programs))]


def test_each_subcommand_runs(commands, tmp_path):
    arm = [*EMULATED, commands[1]]
    check_bench(*arm)
    run(*arm, "tune", "--output", tmp_path / "profile.toml")
    run(*arm, "bench", "--sizes=8", "--iterations=1", ALLRAIL_PROFILE=tmp_path / "profile.toml")
    assert "tcp" in run(*arm, "check-ports", "--transport=tcp")
    assert "complete" in run(*arm, "completions", "bash")
    assert "ok" in run(*arm, "doctor")
    records = Path(__file__).parents[3] / "crates/observe/status/fixtures/version-2"
    assert run(*arm, "status", records) == run(commands[0], "status", records)


def test_an_elastic_job_has_an_arm_coordinator_and_members_of_both_kinds(commands, pythons):
    example = Path(__file__).with_name("members.py")
    script = f"[ $ALLRAIL_NAME = worker-0 ] && exec {pythons[0]} $0; exec {pythons[1]} $0"
    launch = [commands[1], "run", "--ranks=3", "--min-size=3", "--restarts=0", "--no-prefix"]
    lines = run(*EMULATED, *launch, "sh", "-c", script, example).splitlines()
    assert sorted(lines) == ["aarch64 60.0", "aarch64 60.0", "x86_64 60.0"]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_mixed_benchmark_finds_nothing_wrong(commands, transport, dtype):
    for operation in ("all-reduce", "reduce-scatter", "all-to-all"):
        arguments = f"bench {operation} --dtype {dtype} --sizes 8,64K,4M --iterations 2"
        table, *_ = job(commands[1], 2 * commands, arguments, ALLRAIL_TRANSPORT=transport)
        assert [row.split()[-1] for row in table[-3:]] == ["0"] * 3, table


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_all_ranks_of_a_mixed_job_get_the_bits_of_an_x86_job(commands, pythons, transport):
    script = Path(__file__).with_name("bits.py")
    x86, arm = pythons
    expected, *_ = job(commands[0], [x86] * 3, script, ALLRAIL_TRANSPORT=transport)
    assert len(expected) > 70
    for programs in [arm, x86, arm], [x86, arm, x86]:
        ranks = job(commands[0], programs, script, ALLRAIL_TRANSPORT=transport)
        for program, (processor, *results) in zip(programs, ranks, strict=True):
            assert processor.endswith("aarch64" if program == arm else "x86_64")
            assert results == expected[1:]
