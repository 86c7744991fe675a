"""Times PyTorch programs on two ranks, on several backends in turn."""

import argparse
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # DDP imports this on first use: once here, and not in every forked rank.
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (It registers the backend.)

RANKS = 2
SAMPLES = 5
SAMPLE_SECONDS = 0.1

Times = dict[str, float]
"""The seconds that each subject takes."""

# The ranks meet through these, since the `fake` backend does not communicate.
_FORK = multiprocessing.get_context("fork")
_barrier = _FORK.Barrier(RANKS, timeout=300)
_seconds = _FORK.Array("d", RANKS)
_results = _FORK.SimpleQueue()


def communicates() -> bool:
    return dist.get_backend() != "fake"


def sample(call: Callable[[], object], count: int) -> float:
    """Seconds for each of `count` calls, on the slowest rank."""
    _barrier.wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    _seconds[dist.get_rank()] = (time.perf_counter() - start) / count
    _barrier.wait()
    return float(max(_seconds[:]))


def measure(call: Callable[[], object]) -> float:
    """Median seconds for a call, after a warm-up that also sets the length of a sample."""
    count = 2
    while (seconds := sample(call, count)) * count < SAMPLE_SECONDS / 2:
        count *= 2
    count = math.ceil(SAMPLE_SECONDS / seconds)
    return statistics.median(sample(call, count) for _ in range(SAMPLES))


def _run_rank(rank: int, backend: str, store: str, program: Callable[[], Times]) -> None:
    torch.set_num_threads(1)  # As under torchrun.
    os.environ.update(ALLRAIL_PROGRESS="off", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, store, timedelta(minutes=2), RANKS, rank)
    times = program()
    dist.destroy_process_group()
    if rank == 0:
        _results.put(times)


def take_turns(program: Callable[[], Times], backends: list[str], rounds: int) -> dict[str, Times]:
    """Each backend's medians. Every run has fresh processes, so no other backend's thread runs."""
    runs: dict[str, list[Times]] = {backend: [] for backend in backends}
    for _ in range(rounds):
        for backend in backends:
            with tempfile.TemporaryDirectory() as folder:
                arguments = (backend, Path(folder, "store").as_uri(), program)
                start_processes(_run_rank, arguments, RANKS, start_method="fork")  # type: ignore[no-untyped-call]
            runs[backend].append(_results.get())
    return {
        backend: {subject: statistics.median(run[subject] for run in own) for subject in own[0]}
        for backend, own in runs.items()
    }


def parse_rounds(description: str | None, default: int) -> int:
    """Reads `--rounds` from the command line, and prints the heading of the results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=default)
    rounds: int = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"\n{RANKS} ranks, PyTorch {torch.__version__}: median of {rounds} rounds")
    return rounds
