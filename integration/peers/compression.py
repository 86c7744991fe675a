"""Races compressed all-reduces against plain ones over rate-limited links.

Network namespaces stand for hosts, so it needs root and iproute2.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from rails import BYTES, cluster, inside, megabits

# How many times as fast as no compression each must be at 200 Mbit/s.
TARGETS = {"bf16": 1.9, "int8": 3.5}
# The number of hosts, and their links' rate in Mbit/s. Two hosts need only two cores.
CASES = [(3, 200), (3, 1000), (2, 2500), (2, 5000), (2, 10_000), (2, 25_000)]
ROUNDS = 3
# Makes two ranks count as two hosts, though they share memory.
APART = """version = 1
transport = 'shm'
world_size = 2
ring = [0, 1]
groups = [[0], [1]]
rails = [['shm'], ['shm']]
"""


def race(link: str, command: list[str], hosts: int, **variables: str) -> list[float]:
    """Prints a row of the table, and returns each compression's gain."""
    rounds = [
        [megabits([*command, f"--compression={name}"], hosts, **variables) for name in names]
        for names in [("none", *TARGETS)] * ROUNDS
    ]
    plain = statistics.median(speeds[0] for speeds in rounds)
    gains = [statistics.median(speeds[at] / speeds[0] for speeds in rounds) for at in (1, 2)]
    print(f"| {hosts} | {link} | {plain:,.0f} | {gains[0]:.2f} | {gains[1]:.2f} |", flush=True)
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allrail", help="the allrail command")
    bench = [parser.parse_args().allrail, "bench", "--json", f"--sizes={BYTES}"]
    print("| hosts | link, Mbit/s | no compression, Mbit/s | bf16 | int8 |")
    print("|---|---:|---:|---:|---:|")
    gains = {}
    for hosts, rate in CASES:
        with cluster([rate]):
            iterations = 3 if rate <= 1000 else 20
            gains[rate] = race(f"{rate:,}", [*bench, f"--iterations={iterations}"], hosts)
    with cluster([200]), tempfile.TemporaryDirectory() as folder:
        (profile := Path(folder, "profile.toml")).write_text(APART)
        # Both ranks move to the first host.
        command = [*inside(0), *bench, "--transport=shm"]
        race("shared memory", command, 2, ALLRAIL_PROFILE=str(profile))
    if any(gain < aim for gain, aim in zip(gains[200], TARGETS.values(), strict=True)):
        sys.exit("compression gains too little")


if __name__ == "__main__":
    main()
