"""Compares the PyTorch backend's collectives with Gloo's, and with a backend that does nothing."""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from race import SIZES, table
from torch_rounds import RANKS, Times, measure, parse_rounds, sample, take_turns


def goal(size: int) -> int:
    """How many times as fast as Gloo allrail has to be."""
    return 10 if size <= 1 << 20 else 2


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


def all_reduces() -> Times:
    return {label: all_reduce_time(size) for label, size in SIZES.items()}


def small_calls(group: Any) -> dict[str, Callable[[], object]]:
    block = torch.zeros(2)
    whole, other = (torch.zeros(2 * RANKS) for _ in range(2))
    blocks, others = ([torch.zeros(2) for _ in range(RANKS)] for _ in range(2))
    at_root = blocks if dist.get_rank() == 0 else None
    return {
        "all_reduce": lambda: dist.all_reduce(block, group=group),
        "reduce": lambda: dist.reduce(block, 0, group=group),
        "broadcast": lambda: dist.broadcast(block, 0, group=group),
        "all_gather": lambda: dist.all_gather(blocks, block, group=group),
        "all_gather_single": lambda: dist.all_gather_single(whole, block, group=group),
        "gather": lambda: dist.gather(block, at_root, 0, group=group),
        "scatter": lambda: dist.scatter(block, at_root, 0, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter(block, blocks, group=group),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(block, whole, group=group),
        "all_to_all": lambda: dist.all_to_all(others, blocks, group=group),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole, group=group),
        "barrier": lambda: dist.barrier(group),
    }


def small_collectives() -> Times:
    """The two backends take short turns, since the speed of Python varies from second to second."""
    ours, fake = (small_calls(dist.new_group(backend=name)) for name in ("allrail", "fake"))
    times = {}
    for name in ours:
        turns = [(sample(ours[name], 1000), sample(fake[name], 1000)) for _ in range(21)]
        times[name] = statistics.median(own for own, _ in turns)
        times[f"{name} ÷ fake"] = statistics.median(own / other for own, other in turns)
    return times


def main() -> None:
    rounds = parse_rounds(__doc__, 3)
    ours, gloo = take_turns(all_reduces, ["allrail", "gloo"], rounds).values()
    rows: list[list[object]] = [
        [label, ours[label] * 1e6, gloo[label] * 1e6, gloo[label] / ours[label]] for label in SIZES
    ]
    table("`dist.all_reduce`", ["allrail, µs", "Gloo, µs", "Gloo ÷ allrail"], rows)
    missed = [
        f"allrail is not {goal(size)} times as fast as Gloo at {label}"
        for label, size in SIZES.items()
        if gloo[label] / ours[label] < goal(size)
    ]

    ours = take_turns(small_collectives, ["allrail"], rounds)["allrail"]
    names = [name for name in ours if "÷" not in name]
    rows = [[f"`{name}`", ours[name] * 1e6, ours[f"{name} ÷ fake"]] for name in names]
    table("8 bytes a rank", ["allrail, µs", "allrail ÷ `fake`"], rows)
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
