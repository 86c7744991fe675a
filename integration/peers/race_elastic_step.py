"""Times a training step under ElasticDataParallel and under DDP on allrail, in turns.

Run it in a network namespace of its own, since it limits the rate of the loopback device.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from resnet import images, resnet18
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import allrail.torch

RANKS = 2
ROUNDS = 15
ROUND_SECONDS = 0.4
# Each case's link, model and batch size. The perceptrons' steps take about 20 ms.
CASES = [
    ("shared memory", "perceptron", 256),
    ("shared memory", "ResNet-18", 16),
    ("1 Gbit/s", "small perceptron", 256),
    ("1 Gbit/s", "ResNet-18", 16),
]


def build(name: str) -> nn.Module:
    if name == "ResNet-18":
        return resnet18()
    width = 96 if name.startswith("small") else 256
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(
        nn.Flatten(), nn.Linear(3072, width), nn.ReLU(), *hidden, nn.Linear(width, 10)
    )


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader[Any], epochs: Any
) -> Iterator[None]:
    for _ in epochs:
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            yield


def seconds_per_step(steps: Iterator[None], count: int) -> float:
    next(steps)
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    return (time.perf_counter() - start) / count


def member(store: str, link: str, name: str, batch: int) -> None:
    rank = int(os.environ["ALLRAIL_NAME"].removeprefix("worker-"))
    dist.init_process_group("allrail", f"file://{store}", world_size=RANKS, rank=rank)
    dataset = images(8192)
    job = allrail.join()
    runs = []
    for is_elastic in (False, True):
        network = build(name)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9)
        if is_elastic:
            loader = DataLoader(dataset, batch, sampler=allrail.torch.ElasticSampler(job, dataset))
            elastic = allrail.torch.ElasticDataParallel(job, network, optimizer, loader=loader)
            runs.append(train(elastic, optimizer, loader, elastic.epochs(sys.maxsize)))
        else:
            loader = DataLoader(dataset, batch, sampler=DistributedSampler[int](dataset))
            ddp = nn.parallel.DistributedDataParallel(network)
            runs.append(train(ddp, optimizer, loader, range(sys.maxsize)))
    count = torch.tensor(2 + int(ROUND_SECONDS / max(seconds_per_step(run, 3) for run in runs)))
    dist.broadcast(count, 0)
    rounds = [[seconds_per_step(run, int(count)) for run in runs] for _ in range(ROUNDS)]
    if rank == 0:
        ddp_ms, elastic_ms = (
            1000 * statistics.median(times) for times in zip(*rounds, strict=True)
        )
        low, ratio, high = statistics.quantiles([own / theirs for theirs, own in rounds])
        cells = f"{ddp_ms:.1f} ms | {elastic_ms:.1f} ms | {ratio:.2f} ({low:.2f} to {high:.2f})"
        print(f"| {link} | {name} | {cells} |")
    job.stop_after(0)
    list(runs[1])
    dist.destroy_process_group()


def main() -> None:
    print("| link | model | DDP | elastic | ratio, with its quartiles |\n|---|---|---|---|---|")
    launcher = [str(Path(sys.executable).with_name("allrail")), "run", f"-n{RANKS}", "--no-prefix"]
    for link, name, batch in CASES:
        variables = {"OMP_NUM_THREADS": "1", "ALLRAIL_PROGRESS": "off"}
        if link != "shared memory":
            variables["ALLRAIL_TRANSPORT"] = "tcp"
            # Both directions, and the votes, share the device.
            limit = "tc qdisc replace dev lo root tbf rate 2gbit burst 128kb latency 20ms"
            subprocess.run(limit.split(), check=True)
        with tempfile.TemporaryDirectory() as folder:
            case = [__file__, f"{folder}/store", link, name, str(batch)]
            command = [*launcher, f"--min-size={RANKS}", "--restarts=0", sys.executable, *case]
            subprocess.run(command, env=os.environ | variables, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        member(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
