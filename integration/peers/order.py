"""Measures what the fixed order of float sums costs, against algorithms that are free of it."""

import statistics
import sys
from itertools import product

from race import each_round, table

ROUNDS = 9
SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
FORCED = ["centralized", "ring"]


def costs(flags: list[str]) -> list[float]:
    """The default's time ÷ that of each forced algorithm, at each size."""
    bench = [
        sys.argv[1],
        "bench",
        "--json",
        f"--sizes={','.join(map(str, SIZES.values()))}",
        *flags,
    ]
    runs = each_round({name: [*bench, f"--algorithm={name}"] for name in ["auto", *FORCED]}, ROUNDS)

    def ratio(name: str, at: int) -> float:
        return statistics.median(
            run["auto"][at]["time_us"] / run[name][at]["time_us"] for run in runs
        )

    return [ratio(name, at) for name in FORCED for at in range(len(SIZES))]


def main() -> None:
    rows: list[list[object]] = [
        [
            f"{ranks} ranks, {transport}, {dtype}",
            *costs([f"--ranks={ranks}", f"--transport={transport}", f"--dtype={dtype}"]),
        ]
        for ranks, transport, dtype in product([4, 7], ["shm", "tcp"], ["f32", "bf16"])
    ]
    table("the default's time ÷", [f"{name}, {size}" for name in FORCED for size in SIZES], rows)


if __name__ == "__main__":
    main()
