"""A Gloo rank that runs `connect` and `reduce COUNT CALLS` from its input, as `puppet` does."""

import sys

import torch
import torch.distributed as dist


def reduce(count: int, calls: int) -> None:
    """Like `puppet`, it writes each input anew and checks each result."""
    values = torch.empty(count)
    size = dist.get_world_size()
    for call in range(calls):
        dist.all_reduce(values.fill_(call + dist.get_rank()))
        assert bool((values == size * call + size * (size - 1) // 2).all())


def main() -> None:
    for line in sys.stdin:
        match line.split():
            case ["connect"]:
                dist.init_process_group("gloo")
            case ["reduce", count, calls]:
                reduce(int(count), int(calls))
            case _:
                sys.exit(f"unknown command: {line}")
        print("ok", flush=True)


if __name__ == "__main__":
    main()
