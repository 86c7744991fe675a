"""Compares allrail's other types, modes, buffers and sizes with its defaults, on two ranks."""

import os
import statistics
import subprocess

from race import SIZES, bench, each_round, table, take_turns, time_ratios

ROUNDS = 11
VARIANTS = {
    "bf16": "--dtype=bf16",
    "f16": "--dtype=f16",
    "deterministic": "",
    "queued": "--queued",
    "in place": "--in-place",
}


def peak_mib(command: list[str]) -> float:
    """The peak memory of the command's largest process."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as own:
        return os.wait4(own.pid, 0)[2].ru_maxrss / 1024


def main() -> None:
    sizes = list(SIZES.values())
    commands = {name: bench(flags, sizes) for name, flags in VARIANTS.items()}
    commands["deterministic"] = ["env", "ALLRAIL_DETERMINISTIC=1", *commands["deterministic"]]
    commands |= {"default": bench("", sizes), "heap": bench("--rewrite", sizes)}
    commands["shared"] = bench("--rewrite --buffers=shared", sizes)
    runs = each_round(commands, ROUNDS)
    rows: list[list[object]] = [[name, *time_ratios(runs, name, "default")] for name in VARIANTS]
    rows.append(["allocated ÷ heap buffers, both rewritten", *time_ratios(runs, "shared", "heap")])
    table("time ÷ the default's", list(SIZES), rows)
    queued = statistics.median(run["queued"][0]["time_us"] for run in runs)
    print(f"\nA queued call of 8 bytes takes {queued:.1f} µs.")

    # Each power of two, and an odd count just above it.
    steps = [size + extra for power in range(3, 27) for size in [1 << power] for extra in (0, 4)]
    for transport in ("shm", "tcp"):
        own = take_turns({"": bench(f"--transport={transport}", steps)}, 3)[""]
        costs = [row["time_us"] for row in own]
        jumps = [
            (costs[at] / costs[at - 1] / (steps[at] / steps[at - 1]), steps[at])
            for at in range(1, len(steps))
        ]
        jump, size = max(jumps)
        print(
            f"On {transport} the time per byte rises by at most {jump:.2f} times, at {size} bytes."
        )

    large = [64 << 20, 640 << 20]
    rates = take_turns({"": bench("", large)}, 3)[""]
    rows = [
        [
            f"{size >> 20} MiB",
            size / row["time_us"] / 1e3,
            peak_mib(bench("", [size])) - 2 * (size >> 20),
        ]
        for size, row in zip(large, rates, strict=True)
    ]
    table("size", ["GB/s", "MiB beyond the buffers"], rows)


if __name__ == "__main__":
    main()
