"""What else programs do in their training loops, in a job that loses and gains a member."""

import os
import signal
import threading
import time

import pytest
import torch
from members import Members, check_outcomes, die, wait_until
from torch import nn
from torch.utils.data import DataLoader
from workers import FORK

import allrail
from allrail.torch import ElasticDataParallel, ElasticSampler

# Two members' batches of 4 leave a last batch of 3, which BatchNorm cannot take as 2 and 1.
DATA = torch.randn(35, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def build(job, *layers, kind=torch.optim.SGD, **loading):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 4), *layers, nn.Linear(4, 1)).double()
    loader = DataLoader(DATA, 4, sampler=ElasticSampler(job, DATA), **loading)
    return network, kind(network.parameters(), 0.01), loader


def learn(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def evaluating_first(job, may_die):
    network, optimizer, loader = build(job)
    model = ElasticDataParallel(job, network, optimizer, loader=loader)
    for _ in model.epochs(3):
        with torch.no_grad():
            sum(model(batch).sum() for batch in loader)
        for batch in loader:
            may_die(model.step)
            learn(model, optimizer, batch)
            assert network[0].weight.grad is not None
        with pytest.raises(allrail.InvalidError, match="only one loop"):
            for batch in loader:
                learn(model, optimizer, batch)
    return network


def with_state_of_another_type(job, may_die):
    network, optimizer, loader = build(job, kind=torch.optim.NAdam)
    model = ElasticDataParallel(job, network, optimizer, loader=loader)
    for _ in model.epochs(3):
        for batch in loader:
            may_die(model.step)
            learn(model, optimizer, batch)
    return network


class Growing(nn.Module):
    """Has a buffer whose shape is known only after the first batch, as observers do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, features):
        self.calls.resize_(features.shape[1]).fill_(1)
        return features


def unfreezing_with_buffers(job, may_die):
    network, optimizer, loader = build(job, Growing(), nn.BatchNorm1d(4))
    network[0].requires_grad_(False)
    network.register_buffer("history", torch.zeros(0))
    model = ElasticDataParallel(job, network, optimizer, loader=loader)
    for _ in model.epochs(3):
        for batch in loader:
            may_die(model.step)
            network.history.resize_(model.step.number + 1).fill_(1)
            if model.step.number == 2:
                network[0].requires_grad_()
            learn(model, optimizer, batch)
    return network


def accumulating_to_the_end_of_a_schedule(job, may_die):
    network, optimizer, loader = build(job)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    model = ElasticDataParallel(job, network, optimizer, schedule, loader=loader)
    for _ in model.epochs(3):
        for index, batch in enumerate(loader):
            may_die(model.step)
            model(batch).square().mean().backward()
            if index % 2 or index + 1 == len(loader):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
    return network


def clipping_by_hand_without_a_loader(job, may_die):
    network, optimizer, _ = build(job)
    trainer = ElasticDataParallel(job, network, optimizer)
    for step in trainer.steps(12):
        may_die(step)
        before = nn.utils.parameters_to_vector(network.parameters())
        network(DATA[step.rank :: 2]).mean().backward()
        trainer.average(step)
        nn.utils.clip_grad_norm_(network.parameters(), 0.1)
        if trainer.commit(step):
            change = nn.utils.parameters_to_vector(network.parameters()) - before
            assert change.norm().item() == pytest.approx(0.001, rel=1e-3)
    return network


@pytest.mark.parametrize(
    "habit",
    [
        evaluating_first,
        with_state_of_another_type,
        unfreezing_with_buffers,
        accumulating_to_the_end_of_a_schedule,
        clipping_by_hand_without_a_loader,
    ],
)
def test_a_kill_changes_nothing(tmp_path, habit):
    killed = tmp_path / "killed"

    def run(name, is_doomed):
        def may_die(step):
            if is_doomed and (step.number, step.rank) == (8, 1) and not killed.exists():
                killed.touch()
                die()

        def body(job):
            torch.save(habit(job, may_die).state_dict(), folder / f"outcome-{job.name}")

        (folder := tmp_path / name).mkdir()
        with Members(folder, body, min_size=2, max_size=2) as members:
            members.start(2)
            if is_doomed:
                wait_until(lambda: killed.exists() or members.processes[0].exitcode)
                members.start()
            assert sorted(members.finish()) == [-signal.SIGKILL] * is_doomed + [0, 0]
        return folder

    expected = torch.load(next(run("calm", False).glob("outcome-*")))
    assert check_outcomes(run("disturbed", True), expected) == 2


def test_sigterm_to_a_member_and_its_loaders_workers_saves_the_last_step(tmp_path):
    last_step = FORK.RawValue("q", 0)

    def body(job):
        os.setpgid(0, 0)
        network, optimizer, loader = build(job, num_workers=1, persistent_workers=True)
        model = ElasticDataParallel(job, network, optimizer, loader=loader)
        for _ in model.epochs(1_000_000):
            for batch in loader:
                learn(model, optimizer, batch)
                last_step.value = model.step.number
                # The steps that it takes to retire then last until a dead worker is missed.
                time.sleep(0.05)

    with Members(tmp_path, body, max_size=1, checkpoints=tmp_path / "saved") as members:
        members.start()
        wait_until(lambda: last_step.value)
        os.killpg(members.processes[0].pid, signal.SIGTERM)
        assert members.finish() == [0]
    assert (tmp_path / f"saved/step-{last_step.value + 1:012}.safetensors").exists()


def test_ctrl_c_ends_a_member_that_waits_in_the_optimizers_step_and_the_job_goes_on(tmp_path):
    interrupted = FORK.Event()

    def body(job):
        network, optimizer, loader = build(job)
        model = ElasticDataParallel(job, network, optimizer, loader=loader)
        for _ in model.epochs(1):
            for batch in loader:
                model(batch).mean().backward()
                if model.step.rank == 1:
                    with pytest.raises(KeyboardInterrupt):
                        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                        optimizer.step()
                    interrupted.set()
                    os._exit(0)
                interrupted.wait()
                optimizer.step()
        assert job.has_finished and model.step.size == 1

    with Members(tmp_path, body, max_size=2) as members:
        members.start(2)
        assert members.finish() == [0, 0]
