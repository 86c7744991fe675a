"""Races compressed all-reduces against plain ones over rate-limited links.

Network namespaces stand for hosts, so it needs root and iproute2.
"""

import argparse
import statistics
import sys

from rails import BYTES, cluster, megabits

# How many times as fast as no compression each must be at 200 Mbit/s.
TARGETS = {"bf16": 1.9, "int8": 3.5}
# The number of hosts, and their links' rate in Mbit/s. Two hosts need only two cores.
CASES = [(3, 200), (3, 1000), (2, 2500), (2, 5000), (2, 10_000), (2, 25_000), (2, 100_000)]
ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allrail", help="the allrail command")
    bench = [parser.parse_args().allrail, "bench", "--json", "--sizes", str(BYTES)]
    print(
        "| hosts | link, Mbit/s | no compression, Mbit/s | bf16 | int8 |\n|---|---:|---:|---:|---:|"
    )
    missed = False
    for hosts, rate in CASES:
        command = [*bench, "--iterations", str(3 if rate <= 1000 else 20), "--compression"]
        with cluster([rate]):
            rounds = [
                [megabits([*command, name], hosts) for name in ("none", *TARGETS)]
                for _ in range(ROUNDS)
            ]
        plain = statistics.median(speeds[0] for speeds in rounds)
        gains = [statistics.median(speeds[at] / speeds[0] for speeds in rounds) for at in (1, 2)]
        print(
            f"| {hosts} | {rate:,} | {plain:,.0f} | {gains[0]:.2f} | {gains[1]:.2f} |", flush=True
        )
        if rate == 200:
            missed = any(gain < aim for gain, aim in zip(gains, TARGETS.values(), strict=True))
    if missed:
        sys.exit("compression gains too little")


if __name__ == "__main__":
    main()
