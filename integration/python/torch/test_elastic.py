"""Data-parallel training whose members are killed and replaced."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from workers import PATIENCE

ALLRAIL = Path(sys.executable).with_name("allrail")
EXAMPLE = Path(__file__).parents[3] / "examples/elastic.py"
TRAINING = """
import allrail, os, sys, time, torch
from allrail.torch import ElasticDataParallel
from torch import nn

folder, kills = sys.argv[1], sys.argv[2] == "kill"
data = torch.randn(7, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
torch.manual_seed(0 if not kills or not os.listdir(folder) else 1)
model = nn.ModuleList([nn.Linear(4, 2), nn.Linear(1, 1), nn.BatchNorm1d(4)]).double()
scale = nn.Parameter(torch.rand(1, dtype=torch.float64))
optimizer = torch.optim.AdamW([*model.parameters(), scale], lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.8)
with allrail.join() as job:
    trainer = ElasticDataParallel(job, model, optimizer, schedule)
    for step in trainer.steps(30):
        inputs = data.tensor_split(step.size)[step.rank]
        model[2](data)
        (scale * model[0](inputs)).square().mean().backward()
        if kills and step.rank == 0 and step.number == 10 and not os.listdir(folder):
            open(f"{folder}/killed", "w").close()
            os.kill(os.getpid(), 9)
        if kills and step.number == 20 and step.size < 3:
            time.sleep(0.1)
            step.commit(False)
        elif trainer.commit(step, weight=len(inputs)):
            schedule.step()
assert job.has_finished
torch.save(model.state_dict() | {"scale": scale}, f"{folder}/{job.name}")
"""
OVERFLOW = """
import allrail, sys, torch
from allrail.torch import ElasticDataParallel

model, scaler = torch.nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu", init_scale=8)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
with allrail.join() as job:
    trainer = ElasticDataParallel(job, model, optimizer, scaler)
    for step in trainer.steps(3):
        overflows = (step.number, step.rank) == (1, 1)
        scaler.scale(model(torch.tensor([torch.inf if overflows else 1.0]))).backward()
        if sys.argv[1] == "by hand":
            scaler.unscale_(optimizer)
        trainer.commit(step)
        if sys.argv[1] == "by hand":
            scaler.update()
print("ends with", model.weight.item(), scaler.get_scale())
"""


def run(*arguments):
    command = [ALLRAIL, "run", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stderr
    return done


def test_training_that_loses_rank_0_ends_like_one_process_that_lost_nothing(tmp_path):
    for name, flags in [
        ("calm", ["-n", "1", "--min-size", "1"]),
        ("kill", ["-n3", "--min-size=2"]),
    ]:
        (tmp_path / name).mkdir()
        log = run(*flags, sys.executable, "-c", TRAINING, tmp_path / name, name).stderr
    assert "was killed by SIGKILL; it is started again" in log
    first, *others = (torch.load(tmp_path / f"kill/worker-{rank}") for rank in range(3))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, torch.load(tmp_path / "calm/worker-0"))


def test_the_example_learns_and_all_end_alike():
    lines = run("-n2", "--min-size=2", sys.executable, EXAMPLE, "--steps=101").stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines if "loss" in line]
    ends = [line.split()[-1] for line in lines if "ends with" in line]
    assert losses[1] < losses[0] / 3 and ends == [ends[0]] * 2


@pytest.mark.parametrize("way", ["by hand", "left to the trainer"])
def test_one_members_overflow_makes_all_skip_the_step_and_halve_the_scale(way):
    output = run("-n2", "--min-size=2", sys.executable, "-c", OVERFLOW, way).stdout
    assert output.count("ends with -2.0 4.0") == 2, output
