"""An ordinary loop over a data loader, in a job whose members come and go."""

import difflib
import json
import os
import random
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import workers
from members import (
    ALLRAIL,
    REPLICAS,
    Members,
    Training,
    check_outcomes,
    die,
    undisturbed,
    wait_until,
)
from ports import free_port
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from workers import FORK, TORCHRUN, finish, start

import allrail
from allrail.torch import ElasticDataParallel, ElasticSampler

EXAMPLES = Path(__file__).parents[3] / "examples"
WAYS = {
    "plain": {},
    "last batches dropped": {"drop_last": True},
    "loaded by workers": {"num_workers": 1, "persistent_workers": True},
    "accumulated across epochs": {"accumulate": 4},
    "accumulated and flushed": {"accumulate": 4, "flush": True},
    "accumulated without no_sync": {"accumulate": 3, "flush": True, "no_sync": False},
    "scaled, with overflows": {"scale": True},
}


def save_outcome(folder, job, training):
    torch.save(training.outcome(), folder / f"outcome-{job.name}")


@pytest.mark.parametrize("way", WAYS)
def test_training_that_loses_and_gains_members_ends_like_one_undisturbed_process(tmp_path, way):
    def body(job):
        training = Training(job, **WAYS[way])
        for is_last in training.batches(4):
            # In an epoch's last batch, so that a step is repeated that is shorter than others.
            is_due = is_last and (training.sampler.epoch, training.model.step.rank) == (1, 0)
            if is_due and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                die()
        assert job.has_finished
        save_outcome(tmp_path, job, training)

    with Members(tmp_path, body, min_size=REPLICAS) as members:
        members.start(REPLICAS)
        wait_until((tmp_path / "killed").exists)
        members.start()
        assert sorted(members.finish()) == [-signal.SIGKILL, 0, 0, 0, 0]
    assert check_outcomes(tmp_path, undisturbed(4, **WAYS[way])) == REPLICAS


def test_members_that_all_retire_save_their_place_and_another_size_resumes_there(tmp_path):
    first_steps = FORK.SimpleQueue()

    def body(job):
        training = Training(job)
        for count, _ in enumerate(training.batches(3)):
            if count == 0:
                first_steps.put(training.model.step.number)
            if count == 12 and job.max_size == 4:
                job.retire()
        save_outcome(tmp_path, job, training)

    for size in (4, 3):
        (place := tmp_path / str(size)).mkdir()
        sizes = {"min_size": size, "max_size": size}
        with Members(place, body, checkpoints=tmp_path / "saved", **sizes) as members:
            members.start(size)
            assert members.finish() == [0] * size
        (first,) = {first_steps.get() for _ in range(size)}
        assert first == 0 if size == 4 else first > 12
    assert check_outcomes(tmp_path, undisturbed(3)) == 3

    # Any reader of safetensors gets the model under its own names.
    data = max((tmp_path / "saved").iterdir()).read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    assert (header["layers.0.weight"]["dtype"], header["layers.0.weight"]["shape"]) == (
        "F64",
        [8, 4],
    )


def test_random_kills_and_total_losses_lose_and_repeat_no_sample(tmp_path):
    """`KILLS` and `SEED` set the run's length and its choices."""
    kills = int(os.environ.get("KILLS", 40))
    chance = random.Random(os.environ.get("SEED", 0))
    options = {"accumulate": 2, "flush": True}
    batches = FORK.RawValue("q", 0)
    pids = FORK.RawArray("q", REPLICAS)
    final_epoch = FORK.RawValue("q", 0)
    latest_epoch = FORK.RawValue("q", 0)

    class Count(int):
        """A number of epochs that is settled only when the kills are over."""

        def __le__(self, epoch):
            return 0 < final_epoch.value <= epoch

    def body(job):
        training = Training(job, **options)
        for _ in training.batches(Count()):
            batches.value += 1
            pids[training.model.step.rank] = os.getpid()
            latest_epoch.value = training.sampler.epoch
        save_outcome(tmp_path, job, training)

    settings = {"checkpoints": tmp_path / "saved", "checkpoint_interval": 0.1, "progress": "off"}
    total_losses = 0
    with Members(tmp_path, body, **settings) as members:
        members.start(REPLICAS)
        for kill in range(kills):
            before = batches.value
            # Most kills wait for training to go on. The others hit the job while it recovers.
            if chance.random() < 0.7:
                wait_until(lambda before=before: batches.value > before + 8)
            time.sleep(chance.random() * 0.05)
            assert [process.exitcode for process in members.processes] == [None] * REPLICAS
            count = REPLICAS if kill % 20 == 10 else chance.choice([1, 1, 1, 2, 3])
            total_losses += count == REPLICAS
            victims = chance.sample(members.processes, count)
            for victim in victims:
                victim.kill()
            if kill % 50 == 30:
                members.coordinator.kill()
                members.coordinator.wait()
                members.start_coordinator()
            for victim in victims:
                victim.join()
                members.processes.remove(victim)
                victim.close()
            members.start(count)
        wait_until(lambda: set(pids) == {process.pid for process in members.processes})
        final_epoch.value = latest_epoch.value + 20
        assert members.finish() == [0] * REPLICAS
    expected = undisturbed(final_epoch.value, **options)
    assert check_outcomes(tmp_path, expected) == REPLICAS
    print(f"{kills} kills, {total_losses} of all members; {expected['counts'][0]:.0f} steps")
    print(f"loss {expected['loss']:.9f}")


def test_five_changed_lines_make_the_ddp_example_elastic_with_the_same_result():
    scripts = [EXAMPLES / "loader_ddp.py", EXAMPLES / "loader_elastic.py"]
    ddp, elastic = (script.read_text().split('"""')[2].splitlines() for script in scripts)
    added = [line for line in difflib.ndiff(ddp, elastic) if line.startswith("+ ") and line[2:]]
    assert len(added) == 5, added
    torchrun = [*TORCHRUN, "--nproc-per-node=2", "--master-port", free_port()]
    launcher = [ALLRAIL, "run", "-n2", "--min-size=1", "--no-prefix", sys.executable]
    outputs = [finish(start(*torchrun, scripts[0])), finish(start(*launcher, scripts[1]))]
    losses = re.findall(r"loss [\d.]+", "".join(outputs))
    assert losses == [losses[0]] * 4, outputs


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten())
        self.last = nn.Linear(16, 1)

    def forward(self, images, is_checkpointed):
        features = self.first(images)
        if is_checkpointed:
            return checkpoint(self.last, features, use_reentrant=True)
        return self.last(features)


@pytest.mark.parametrize("way", ["autocast", "checkpointed", "compiled"])
def test_a_model_with_buffers_learns_as_under_ddp(tmp_path, way):
    images = torch.randn(24, 3, 4, 4, generator=torch.Generator().manual_seed(0))

    def build():
        torch.manual_seed(0)
        network = Layers().to(memory_format=torch.channels_last)
        return network, torch.optim.Adam(network.parameters(), 0.01, eps=1e-3, fused=True)

    def train(model, optimizer, loader, epochs, name):
        forward = torch.compile(model, backend="aot_eager") if way == "compiled" else model
        for epoch in epochs:
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                optimizer.zero_grad(set_to_none=False)
                with torch.autocast("cpu", enabled=way == "autocast"):
                    loss = forward(batch, way == "checkpointed").float().square().mean()
                loss.backward()
                optimizer.step()
        torch.save(model.state_dict(), tmp_path / name)

    def elastic(job):
        network, optimizer = build()
        loader = DataLoader(images, 4, sampler=ElasticSampler(job, images))
        model = ElasticDataParallel(job, network, optimizer, loader=loader)
        train(model, optimizer, loader, model.epochs(2), f"outcome-{job.name}")

    def ddp(rank):
        network, optimizer = build()
        loader = DataLoader(images, 4, sampler=torch.utils.data.DistributedSampler(images))
        train(nn.parallel.DistributedDataParallel(network), optimizer, loader, range(2), str(rank))

    with Members(tmp_path, elastic, min_size=2, max_size=2) as members:
        members.start(2)
        assert members.finish() == [0, 0]
    workers.job(2, ddp)
    assert check_outcomes(tmp_path, torch.load(tmp_path / "0")) == 2


def test_leaving_an_epoch_early_keeps_what_the_program_does_after_it(tmp_path):
    def body(job):
        training = Training(job)
        assert len(training.loader) == len(list(training.loader)) == 11
        for _ in training.epochs(3):
            for index, batch in enumerate(training.loader):
                if index == 2:
                    break
                training.model(*batch).backward()
                training.optimizer.step()
            training.by_step.step()
        assert (training.by_step.last_epoch, training.model.step.number) == (3, 6)

    with Members(tmp_path, body, min_size=2, max_size=2) as members:
        members.start(2)
        assert members.finish() == [0, 0]


class Unsafe:
    def state_dict(self):
        return {"generator": random.Random()}


def test_mistakes_are_named(tmp_path):
    def body(job):
        training = Training(job)
        with pytest.raises(allrail.InvalidError, match="take the epochs from"):
            training.optimizer.step()
        network, optimizer = training.network, torch.optim.SGD(training.network.parameters())
        with pytest.raises(allrail.InvalidError, match="an ElasticSampler as its sampler"):
            ElasticDataParallel(job, network, optimizer, loader=DataLoader(training.data))
        with pytest.raises(allrail.InvalidError, match=r"holds random\.Random, which allrail does"):
            ElasticDataParallel(job, network, optimizer, Unsafe())
        next(training.epochs(1))
        for batch in training.loader:
            with pytest.raises(allrail.InvalidError, match="not in a closure"):
                training.optimizer.step(lambda: None)
            training.optimizer.param_groups[0]["lr"] = training.model.step.rank
            with pytest.raises(allrail.MismatchError, match="different batches or learning rates"):
                training.model(*batch).backward()
            training.model.step.barrier()
            break

    with Members(tmp_path, body, min_size=2, max_size=2) as members:
        members.start(2)
        assert members.finish() == [0, 0]


def test_a_checkpoint_of_version_1_resumes_in_the_middle_of_its_epoch(tmp_path):
    shutil.copytree(
        EXAMPLES.parent / "integration/fixtures/pytorch-checkpoint-1", tmp_path / "saved"
    )

    def body(job):
        training = Training(job, scale=True)
        batches = training.batches(3)
        next(batches)
        assert training.sampler.epoch == 1 and training.sampler.position > 0
        list(batches)
        save_outcome(tmp_path, job, training)

    with Members(tmp_path, body, max_size=1, checkpoints=tmp_path / "saved") as members:
        members.start()
        assert members.finish() == [0]
    assert check_outcomes(tmp_path, undisturbed(3, scale=True)) == 1
