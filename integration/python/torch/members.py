"""Elastic jobs whose members are forked, and a small training run with a known outcome."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from ports import free_port
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from workers import FORK, PATIENCE

import allrail
from allrail.torch import ElasticDataParallel, ElasticSampler

ALLRAIL = Path(sys.executable).with_name("allrail")
# Four members' batches of 2 leave a last batch of 3, and so a member with no share.
SAMPLES = 83
BATCH = 2
REPLICAS = 4


class Members:
    """A coordinator, and members that each run `body(job)`."""

    def __init__(self, folder, body, **settings):
        self.folder = folder
        self.body = body
        address = f"127.0.0.1:{free_port()}"
        self.settings = {"coordinator": address, "token": "test", "max_size": REPLICAS}
        self.settings |= {"records": "off", "startup_timeout": PATIENCE} | settings
        self.processes = []
        self.start_coordinator()

    def start_coordinator(self):
        command = [sys.executable, "-m", "allrail", "coordinator", "--quiet"]
        command += ["--state", self.folder / "state", "--listen", self.settings["coordinator"]]
        self.coordinator = subprocess.Popen(command, env=os.environ | {"ALLRAIL_TOKEN": "test"})

    def start(self, count=1):
        def run():
            with allrail.join(**self.settings) as job:
                self.body(job)

        for _ in range(count):
            self.processes.append(FORK.Process(target=run))
            self.processes[-1].start()

    def finish(self):
        """The members' exit codes, in the order in which they were started."""
        deadline = time.monotonic() + PATIENCE
        for process in self.processes:
            process.join(deadline - time.monotonic())
        return [process.exitcode for process in self.processes]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self.coordinator.kill()
        self.coordinator.wait()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Network(nn.Module):
    """Its `seen` grows for each sample, so the committed gradients show which were trained on."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.seen = nn.Parameter(torch.zeros(SAMPLES))
        self.for_sample_7 = nn.Parameter(torch.ones(1))
        self.never_used = nn.Parameter(torch.ones(1))

    def forward(self, numbers, inputs):
        losses = (self.layers(inputs)[:, 0] - inputs.sin().sum(dim=1)).square() - self.seen[numbers]
        if 7 in numbers:
            losses = losses + (numbers == 7) * self.for_sample_7.square()
        return losses.mean()


class Training:
    """A loop as PyTorch's users write it. With no `job` it is one process's, with no allrail."""

    def __init__(
        self,
        job=None,
        accumulate=1,
        flush=False,
        no_sync=True,
        scale=False,
        device="cpu",
        **loading,
    ):
        self.device = device
        self.accumulate, self.flush, self.no_sync = accumulate, flush, no_sync and job
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(SAMPLES, 4, generator=generator, dtype=torch.float64)
        self.data = TensorDataset(torch.arange(SAMPLES), inputs)
        torch.manual_seed(0)
        self.model = self.network = network = Network().double().to(device)
        self.weights = [*network.layers.parameters(), network.for_sample_7, network.never_used]
        groups = [{"params": self.weights, "weight_decay": 0.01}, {"params": [network.seen]}]
        self.optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.5)
        schedulers = torch.optim.lr_scheduler
        self.by_step = schedulers.LambdaLR(self.optimizer, lambda step: 1 + np.cos(step / 7) / 2)
        self.by_epoch = schedulers.StepLR(torch.optim.SGD([torch.zeros(1)]), 1)
        kind = torch.device(device).type
        self.scaler = torch.amp.GradScaler(kind, growth_interval=3, enabled=scale)
        if job is None:
            self.sampler = DistributedSampler(self.data, num_replicas=1, rank=0)
            self.loader = DataLoader(self.data, BATCH * REPLICAS, sampler=self.sampler, **loading)
            self.epochs = range
        else:
            self.sampler = ElasticSampler(job, self.data, REPLICAS)
            self.loader = DataLoader(self.data, BATCH, sampler=self.sampler, **loading)
            others = self.by_step, self.by_epoch, self.scaler
            self.model = ElasticDataParallel(
                job, network, self.optimizer, *others, loader=self.loader
            )
            self.epochs = self.model.epochs

    def batches(self, epochs):
        """Trains, and yields before each batch whether it is the epoch's last."""
        for epoch in self.epochs(epochs):
            self.sampler.set_epoch(epoch)
            for index, (numbers, inputs) in enumerate(self.loader):
                yield index + 1 == len(self.loader)
                is_due = (index + 1) % self.accumulate == 0
                is_due |= self.flush and index + 1 == len(self.loader)
                is_local = self.no_sync and not is_due
                with self.model.no_sync() if is_local else contextlib.nullcontext():
                    loss = self.model(numbers.to(self.device), inputs.to(self.device))
                    if self.scaler.is_enabled() and 11 in numbers:
                        loss = loss * torch.inf
                    self.scaler.scale(loss).backward()
                if is_due:
                    self.scaler.unscale_(self.optimizer)
                    nn.utils.clip_grad_norm_(self.weights, 1.0)
                    self.scaler.step(self.optimizer)
                    self.scaler.update()
                    self.optimizer.zero_grad()
                    self.by_step.step()
            self.by_epoch.optimizer.step()
            self.by_epoch.step()

    def outcome(self):
        counts = [self.by_step.last_epoch, self.by_epoch.last_epoch, self.scaler.get_scale()]
        self.network.cpu()
        with torch.no_grad():
            loss = self.network(*self.data.tensors) + self.network.seen.mean()
        return self.network.state_dict() | {"counts": torch.tensor(counts), "loss": loss}


def undisturbed(epochs, **options):
    training = Training(**options)
    for _ in training.batches(epochs):
        pass
    return training.outcome()


def check_outcomes(folder, expected, spread=0):
    """The members that finished have saved their outcomes. Returns how many they are."""
    first, *others = (torch.load(path) for path in folder.glob("outcome-*"))
    torch.testing.assert_close(first, expected, rtol=1e-9, atol=1e-9)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=spread)
    return 1 + len(others)
