"""Races all-reduce of device tensors against Gloo's, with both ranks on one device.

That is the first GPU, or with TEST_DEVICE=sim the tests' simulated device.
"""

import importlib
import os
import sys

import torch
import torch.distributed as dist
from race import table
from torch import Tensor
from torch_rounds import RANKS, Times, measure, parse_rounds, take_turns

IS_SIMULATED = os.environ.get("TEST_DEVICE") == "sim"
DEVICE = "sim:0" if IS_SIMULATED else "cuda:0"
SIZES = {f"{count} KiB": count << 10 for count in (4, 64)}
SIZES |= {f"{count} MiB": count << 20 for count in (1, 16, 64, 256)}
GOAL = 2


def all_reduce_time(size: int) -> float:
    # Zeros, because any other sum would overflow when repeated in place.
    tensor = torch.zeros(size // 4).to(DEVICE)
    host: Tensor | None = None
    if IS_SIMULATED and dist.get_backend() == "gloo":
        # Gloo takes no third party's device, so this does what it does for CUDA.
        host = torch.empty(tensor.shape, pin_memory=True)

    def all_reduce() -> None:
        if host is None:
            dist.all_reduce(tensor)
        else:
            dist.all_reduce(host.copy_(tensor))
            tensor.copy_(host, non_blocking=True)
        torch.accelerator.current_stream(DEVICE).synchronize()

    seconds = measure(all_reduce)
    pattern = (torch.arange(size // 4) % 251 + 1).float()
    tensor.copy_(pattern * (dist.get_rank() + 1))
    all_reduce()
    if not torch.equal(tensor.cpu(), pattern * sum(range(RANKS + 1))):
        raise RuntimeError(f"{dist.get_backend()} gave a wrong sum of {size} bytes")
    return seconds


def all_reduces() -> Times:
    return {label: all_reduce_time(size) for label, size in SIZES.items()}


def main() -> None:
    if IS_SIMULATED:
        importlib.import_module("simulated").set_lateness(0)
    rounds = parse_rounds(__doc__, 3)
    ours, gloo = take_turns(all_reduces, ["allrail", "gloo"], rounds).values()
    rows: list[list[object]] = [
        [label, ours[label] * 1e6, gloo[label] * 1e6, gloo[label] / ours[label]] for label in SIZES
    ]
    table(f"`dist.all_reduce` on {DEVICE}", ["allrail, µs", "Gloo, µs", "Gloo ÷ allrail"], rows)
    missed = [label for label in SIZES if gloo[label] / ours[label] < GOAL]
    # The simulated device copies with the ranks' own cores, so the goal is not for it.
    if missed and not IS_SIMULATED:
        sys.exit(f"allrail is not {GOAL} times as fast as Gloo at {', '.join(missed)}")


if __name__ == "__main__":
    main()
