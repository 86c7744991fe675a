"""Compares the PyTorch backend with Gloo in alternating runs, and prints Markdown tables."""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # DDP imports this on first use: once here, and not in every forked rank.
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import start_processes
from torch.nn.parallel import DistributedDataParallel

RANKS = 2
SIZES = {"8 B": 8, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
LAYERS = 6
WIDTH = 2048
BATCH = 16
SAMPLES = 5
SAMPLE_SECONDS = 0.1


def goal(size: int) -> int:
    """How many times as fast as Gloo allrail has to be."""
    return 10 if size <= 1 << 20 else 2


def sample(call: Callable[[], object], count: int) -> float:
    """Seconds for each of `count` calls, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    seconds = torch.tensor([(time.perf_counter() - start) / count], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(call: Callable[[], object]) -> float:
    """Median seconds for a call, after a warm-up that also sets the length of a sample."""
    count = 2
    while (seconds := sample(call, count)) * count < SAMPLE_SECONDS / 2:
        count *= 2
    count = math.ceil(SAMPLE_SECONDS / seconds)
    return statistics.median(sample(call, count) for _ in range(SAMPLES))


def all_reduce_time(size: int) -> float:
    pattern = (torch.arange(size // 4) % 251 + 1).float()
    # Zeros, because any other sum would overflow when repeated in place.
    tensor = torch.zeros_like(pattern)
    seconds = measure(lambda: dist.all_reduce(tensor))
    tensor += pattern * (dist.get_rank() + 1)
    dist.all_reduce(tensor)
    if not torch.equal(tensor, pattern * sum(range(RANKS + 1))):
        raise RuntimeError(f"{dist.get_backend()} gave a wrong sum of {size} bytes")
    return seconds


def ddp_step_time() -> float:
    torch.manual_seed(dist.get_rank())
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
    model = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs, targets = torch.randn(2, BATCH, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        nn.MSELoss()(model(inputs), targets).backward()
        optimizer.step()

    seconds = measure(step)
    for parameter in model.parameters():
        first = parameter.detach().clone()
        dist.broadcast(first, src=0)
        if not torch.equal(first, parameter):
            raise RuntimeError(f"the ranks' weights drifted apart on {dist.get_backend()}")
    return seconds


def run_rank(rank: int, backend: str, directory: Path) -> None:
    torch.set_num_threads(1)  # As under torchrun.
    os.environ.update(ALLRAIL_PROGRESS="off", GLOO_SOCKET_IFNAME="lo")
    store = (directory / "store").as_uri()
    dist.init_process_group(backend, store, timedelta(minutes=2), RANKS, rank)
    seconds = {label: all_reduce_time(size) for label, size in SIZES.items()}
    seconds["DDP"] = ddp_step_time()
    dist.destroy_process_group()
    if rank == 0:
        (directory / "seconds").write_text(json.dumps(seconds))


def times(backend: str) -> dict[str, float]:
    """Runs one sweep in fresh processes, so that no thread of the other backend is running."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        start_processes(  # type: ignore[no-untyped-call]
            run_rank, (backend, directory), RANKS, start_method="fork"
        )
        seconds: dict[str, float] = json.loads((directory / "seconds").read_text())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    runs: dict[str, list[dict[str, float]]] = {"allrail": [], "gloo": []}
    for _ in range(arguments.rounds):
        for backend, sweeps in runs.items():
            sweeps.append(times(backend))

    def medians(label: str) -> list[float]:
        return [statistics.median(sweep[label] for sweep in sweeps) for sweeps in runs.values()]

    print(f"\n{RANKS} ranks, PyTorch {torch.__version__}: median of {arguments.rounds} rounds\n")
    print("| `dist.all_reduce` | allrail, µs | Gloo, µs | Gloo ÷ allrail |")
    print("|---|---:|---:|---:|")
    missed = []
    for label, size in SIZES.items():
        ours, theirs = medians(label)
        print(f"| {label} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {theirs / ours:.1f} |")
        if theirs / ours < goal(size):
            missed.append(f"allrail is not {goal(size)} times as fast as Gloo at {label}")

    ours, theirs = medians("DDP")
    model = f"{LAYERS * WIDTH * (WIDTH + 1) / 1e6:.1f} million parameters, {BATCH} samples a rank"
    print("\n| DDP step | allrail, ms | Gloo, ms | Gloo ÷ allrail |")
    print("|---|---:|---:|---:|")
    print(f"| {model} | {ours * 1e3:,.1f} | {theirs * 1e3:,.1f} | {theirs / ours:.2f} |")
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
