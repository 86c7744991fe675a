"""Compares `allrail bench` with Open MPI in alternating runs, and prints Markdown tables."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
OPERATIONS = [
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "broadcast",
    "all-to-all",
    "send-receive",
]

OB1 = "--mca pml ob1 --mca btl self,sm"
# Which of these is fastest on shared memory differs by size, so all of them run.
SET_UPS = {
    "shm": {
        "ob1": OB1,
        "ucc": f"{OB1} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100",
        "ucx": "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=self,sm",
    },
    "tcp": {"ob1": "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"},
}

Sweep = list[dict[str, float]]
"""One row for each size."""


def bench(flags: str, sizes: list[int]) -> list[str]:
    """A command line for `allrail bench`. The script's first argument is the path of `allrail`."""
    return [sys.argv[1], "bench", "--json", f"--sizes={','.join(map(str, sizes))}", *flags.split()]


def sweep(command: list[str]) -> Sweep:
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not rows or any(row["wrong"] for row in rows):
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return rows


def each_round(commands: dict[str, list[str]], rounds: int) -> list[dict[str, Sweep]]:
    return [{name: sweep(command) for name, command in commands.items()} for _ in range(rounds)]


def time_ratios(runs: list[dict[str, Sweep]], name: str, base: str) -> list[float]:
    """For each size, the median of the time of `name` ÷ the time of `base`.

    Each ratio is taken within one round, since the distance between the cores varies by round.
    """
    return [
        statistics.median(run[name][at]["time_us"] / run[base][at]["time_us"] for run in runs)
        for at in range(len(runs[0][name]))
    ]


def take_turns(commands: dict[str, list[str]], rounds: int) -> dict[str, Sweep]:
    """Runs the commands in turn, `rounds` times, and returns each command's medians."""
    runs = each_round(commands, rounds)
    return {
        name: [
            {key: statistics.median(row[key] or 0 for row in rows) for key in ("time_us", "p99_us")}
            for rows in zip(*(run[name] for run in runs), strict=True)
        ]
        for name in commands
    }


def table(title: str, columns: list[str], rows: list[list[object]]) -> None:
    print(f"\n| {' | '.join([title, *columns])} |\n|---|{'---:|' * len(columns)}")
    for row in rows:
        cells = (f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def race(
    arguments: argparse.Namespace, operation: str, ranks: int, transport: str
) -> dict[str, Sweep]:
    sizes = [str(size) for size in SIZES.values()]
    is_main = (operation, ranks) == ("all-reduce", 2)
    ours = [arguments.allrail, "bench", operation, "--json", f"--ranks={ranks}"]
    ours += [f"--transport={transport}", f"--sizes={','.join(sizes)}"]
    commands = {"allrail": ours + ["--tail"] * is_main}
    if is_main and transport == "shm":
        commands["shared"] = [*ours, "--buffers=shared"]
    crowded = ranks > len(os.sched_getaffinity(0))
    mpirun = [str(arguments.mpi / "bin/mpirun"), "-n", str(ranks)]
    mpirun += ["--allow-run-as-root"] * (os.geteuid() == 0) + ["--oversubscribe"] * crowded
    for name, flags in SET_UPS[transport].items():
        # UCX and UCC spin without yielding, which takes minutes with more ranks than cores.
        if name == "ob1" or not crowded:
            commands[name] = [*mpirun, *flags.split(), arguments.program, operation, *sizes]
    results = take_turns(commands, arguments.rounds)
    peers = [results.pop(name) for name in SET_UPS[transport] if name in results]
    results["Open MPI"] = [
        {key: min(row[key] for row in rows) for key in rows[0]} for rows in zip(*peers, strict=True)
    ]
    return results


def leads(results: dict[str, Sweep], name: str = "allrail") -> list[float]:
    """The best Open MPI's time over ours at each size, and then their geometric mean."""
    pairs = zip(results["Open MPI"], results[name], strict=True)
    ratios = [theirs["time_us"] / ours["time_us"] for theirs, ours in pairs]
    return [*ratios, statistics.geometric_mean(ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allrail", required=True, help="the allrail command")
    parser.add_argument("--mpi", required=True, type=Path, help="where Open MPI is installed")
    parser.add_argument("--program", required=True, help="mpi_bench.c, compiled")
    parser.add_argument("--operation", choices=OPERATIONS, nargs="+", default=OPERATIONS[:1])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--transport", choices=list(SET_UPS), nargs="+", default=list(SET_UPS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", type=Path, help="a file for all the medians, as JSON")
    arguments = parser.parse_args()

    races = {
        f"{operation}, {ranks} ranks, {transport}": race(arguments, operation, ranks, transport)
        for operation, ranks, transport in itertools.product(
            arguments.operation, arguments.ranks, arguments.transport
        )
    }
    if arguments.save:
        arguments.save.write_text(json.dumps(races))
    summary: list[list[object]] = []
    for title, results in races.items():
        summary.append([title, *leads(results)])
        if "shared" in results:
            summary.append(["the same on allocated buffers", *leads(results, "shared")])
        rows: list[list[object]] = [
            [name, *(row["time_us"] for row in own)] for name, own in results.items()
        ]
        for name in ("allrail", "Open MPI") if results["allrail"][0]["p99_us"] else ():
            tails = [row["p99_us"] for row in results[name][:2]]
            rows.append([f"{name}, 99th percentile", *tails, "", "", ""])
        table(f"{title}: µs", list(SIZES), rows)
    table("best Open MPI ÷ allrail", [*SIZES, "lead"], summary)
    main_races = [own for title, own in races.items() if title.startswith("all-reduce, 2 ranks")]
    if any(leads(results)[-1] < 1 for results in main_races):
        sys.exit("allrail is slower than Open MPI")


if __name__ == "__main__":
    main()
