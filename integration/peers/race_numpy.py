"""Compares small calls on NumPy arrays with mpi4py's, on two ranks.

The argument is the folder of the MPIs. Given a library's name instead, the script runs one rank.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
from race import mpi_launchers, table, take_turns

ROUNDS = 5
CALLS = 100_000
NAMES = ["all-reduce", "all-gather", "reduce-scatter", "broadcast", "all-to-all", "ping-pong"]

block, part = numpy.ones((2, 2), numpy.float32)
whole, other = numpy.ones((2, 4), numpy.float32)
Calls = list[Callable[[], object]]


def allrail_calls() -> tuple[int, Calls]:
    import allrail

    world = allrail.connect()
    ping_pong = [
        lambda: (world.send(block, 1), world.receive(part, 1)),
        lambda: (world.receive(part, 0), world.send(block, 0)),
    ]
    return world.rank, [
        lambda: world.all_reduce(block, out=part),
        lambda: world.all_gather(block, whole),
        lambda: world.reduce_scatter(whole, part),
        lambda: world.broadcast(part, 0),
        lambda: world.all_to_all(whole, other),
        ping_pong[world.rank],
    ]


def mpi_calls() -> tuple[int, Calls]:
    from mpi4py import MPI

    world: Any = MPI.COMM_WORLD
    ping_pong = [
        lambda: (world.Send(block, 1), world.Recv(part, 1)),
        lambda: (world.Recv(part, 0), world.Send(block, 0)),
    ]
    return world.rank, [
        lambda: world.Allreduce(block, part),
        lambda: world.Allgather(block, whole),
        lambda: world.Reduce_scatter_block(whole, part),
        lambda: world.Bcast(part, 0),
        lambda: world.Alltoall(whole, other),
        ping_pong[world.rank],
    ]


def run_rank(rank: int, calls: Calls) -> None:
    for call in calls:
        # The first pass warms up. The closing all-reduce waits for the slower rank, and is checked.
        for count in CALLS // 10, CALLS:
            start = time.perf_counter()
            for _ in range(count):
                call()
            block[:] = rank + 1
            calls[0]()
            time_us = (time.perf_counter() - start) / count * 1e6
        if rank == 0:
            print(json.dumps({"time_us": time_us, "p99_us": 0, "wrong": int(sum(part != 3))}))


def main(tools: Path) -> None:
    script = [sys.executable, __file__]
    commands = {
        "allrail": [
            sys.executable,
            "-m",
            "allrail",
            "run",
            "-n2",
            "--no-prefix",
            *script,
            "allrail",
        ]
    }
    for name, (launcher, folder) in mpi_launchers(tools, 2, "shm").items():
        library = min((tools / folder / "lib").glob("libmpi.so*"))
        commands[name] = [*launcher, "env", f"MPI4PY_LIBMPI={library}", *script, "mpi4py"]
    results = take_turns(commands, ROUNDS)
    rows: list[list[object]] = []
    for name, (ours, *theirs) in zip(NAMES, zip(*results.values(), strict=True), strict=True):
        best = min(row["time_us"] for row in theirs)
        rows.append([name, ours["time_us"], best, best / ours["time_us"]])
    table("8 bytes a rank", ["allrail, µs", "best mpi4py, µs", "mpi4py ÷ allrail"], rows)


if __name__ == "__main__":
    match sys.argv[1]:
        case "allrail":
            run_rank(*allrail_calls())
        case "mpi4py":
            run_rank(*mpi_calls())
        case tools:
            main(Path(tools))
