"""Each framework's losses on allrail are those on Gloo."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
REPLACING = [sys.executable, "-m", "allrail", "run", "-n2", "--replace-gloo", sys.executable]
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(HERE),
    # DeepSpeed compiles an extension with the ninja that is installed beside Python.
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}


@pytest.fixture
def losses(tmp_path):
    def run(backend, *command, **variables):
        environment = os.environ | ENVIRONMENT | variables
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        outcome = json.loads(re.search(r"outcome: (.*)", done.stdout)[1])
        assert outcome["backend"] == backend and len(set(outcome["losses"])) == 6
        return (
            pytest.approx(outcome["losses"], rel=1e-5) if backend == "gloo" else outcome["losses"]
        )

    return run


@pytest.mark.parametrize("name", ["trainer", "accelerate", "tensor_parallelism"])
def test_an_unchanged_program_under_allrail_run_and_torchrun(name, losses):
    program = HERE / f"with_{name}.py"
    expected = losses("gloo", *TORCHRUN, program)
    assert losses("allrail", *REPLACING, program) == expected
    assert losses("allrail", *TORCHRUN, program, ALLRAIL_REPLACE_GLOO="1") == expected


@pytest.mark.parametrize("name", ["lightning", "ray"])
def test_a_framework_that_starts_its_own_ranks(name, losses):
    command = sys.executable, HERE / f"with_{name}.py"
    assert losses("allrail", *command, "allrail") == losses("gloo", *command, "gloo")


@pytest.mark.parametrize("stage", ["2", "3"])
def test_deepspeed(stage, losses):
    command = *TORCHRUN, HERE / "with_deepspeed.py"
    assert losses("allrail", *command, "allrail", stage) == losses("gloo", *command, "gloo", stage)
