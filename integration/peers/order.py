"""Measures the cost of summing floats in a fixed order, against algorithms that do not."""

from itertools import product

from race import bench, each_round, table, time_ratios

ROUNDS = 9
SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
FORCED = ["centralized", "ring"]


def costs(flags: str) -> list[float]:
    """The default's time ÷ that of each forced algorithm, at each size."""
    command = bench(flags, list(SIZES.values()))
    commands = {name: [*command, f"--algorithm={name}"] for name in ["auto", *FORCED]}
    runs = each_round(commands, ROUNDS)
    return [ratio for name in FORCED for ratio in time_ratios(runs, "auto", name)]


def main() -> None:
    rows: list[list[object]] = [
        [
            f"{ranks} ranks, {transport}, {dtype}",
            *costs(f"--ranks={ranks} --transport={transport} --dtype={dtype}"),
        ]
        for ranks, transport, dtype in product([4, 7], ["shm", "tcp"], ["f32", "bf16"])
    ]
    table("the default's time ÷", [f"{name}, {size}" for name in FORCED for size in SIZES], rows)


if __name__ == "__main__":
    main()
