"""Compares `allrail bench` with three MPIs in alternating runs, and prints Markdown tables."""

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
    "ping-pong",
]

OB1 = "--mca pml ob1 --mca btl self,sm"
# Which of these is fastest on shared memory differs by size, so all of them run.
OPEN_MPI = {
    "shm": {
        "ob1": OB1,
        "ucc": f"{OB1} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100",
        "ucx": "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=self,sm",
    },
    "tcp": {"ob1": "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"},
}

MPICH = {
    "shm": "UCX_TLS=self,sm",
    "tcp": "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo",
}
INTEL_MPI = {
    "shm": "I_MPI_FABRICS=shm",
    # Without the last setting, its collectives use shared memory whatever the fabric is.
    "tcp": "I_MPI_FABRICS=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo I_MPI_SHM=off"
    " I_MPI_COLL_INTRANODE=pt2pt",
}
BEST = "best MPI"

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


def mpi_launchers(tools: Path, ranks: int, transport: str) -> dict[str, tuple[list[str], str]]:
    """For each MPI, the command that starts a program under it, and its folder in `tools`."""
    crowded = ranks > len(os.sched_getaffinity(0))
    mpirun = [str(tools / "mpi/bin/mpirun"), "-n", str(ranks)]
    mpirun += ["--allow-run-as-root"] * (os.geteuid() == 0) + ["--oversubscribe"] * crowded
    launchers = {
        f"Open MPI, {name}": ([*mpirun, *flags.split()], "mpi")
        for name, flags in OPEN_MPI[transport].items()
    }
    if crowded:
        # The others spin without yielding, which takes minutes with more ranks than cores.
        return {"Open MPI, ob1": launchers["Open MPI, ob1"]}
    local = ["-hosts", "127.0.0.1", "-n", str(ranks)]
    mpiexec = [str(tools / "mpich/bin/mpiexec"), "-launcher", "fork", "-bind-to", "core"]
    launchers["MPICH"] = ["env", *MPICH[transport].split(), *mpiexec, *local], "mpich"
    root = tools / "intel-mpi"
    settings = [f"I_MPI_ROOT={root}", f"LD_LIBRARY_PATH={root}/lib", *INTEL_MPI[transport].split()]
    hydra = [str(root / "bin/mpiexec.hydra"), "-bootstrap", "fork"]
    launchers["Intel MPI"] = ["env", *settings, *hydra, *local], "intel-mpi"
    return launchers


def race(
    arguments: argparse.Namespace, operation: str, ranks: int, transport: str
) -> dict[str, Sweep]:
    # Every rank's block must have an element, or an MPI returns without communicating.
    least = 4 * ranks if operation in ("all-gather", "reduce-scatter", "all-to-all") else 0
    sizes = [str(max(size, least)) for size in SIZES.values()]
    ours = [str(arguments.programs / "allrail"), "bench", operation, "--json", "--rewrite"]
    ours += [f"--ranks={ranks}", f"--transport={transport}", f"--sizes={','.join(sizes)}"]
    commands = {"allrail": ours + ["--tail"] * ((operation, ranks) == ("all-reduce", 2))}
    peers = mpi_launchers(arguments.tools, ranks, transport)
    for name, (launcher, folder) in peers.items():
        # Intel MPI runs programs that were built for MPICH.
        program = arguments.programs / ("mpi-bench" if folder == "mpi" else "mpich-bench")
        commands[name] = [*launcher, str(program), operation, *sizes]
    results = take_turns(commands, arguments.rounds)
    results[BEST] = [
        {key: min(row[key] for row in rows) for key in rows[0]}
        for rows in zip(*(results[name] for name in peers), strict=True)
    ]
    return results


def leads(results: dict[str, Sweep]) -> list[float]:
    """The best MPI's time over ours at each size, and then their geometric mean."""
    pairs = zip(results[BEST], results["allrail"], strict=True)
    ratios = [theirs["time_us"] / ours["time_us"] for theirs, ours in pairs]
    return [*ratios, statistics.geometric_mean(ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", required=True, type=Path, help="where the MPIs are installed")
    parser.add_argument("--programs", required=True, type=Path, help="where the benchmarks are")
    operations = [*OPERATIONS, "send-receive"]
    parser.add_argument("--operation", choices=operations, nargs="+", default=OPERATIONS)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--transport", choices=list(MPICH), nargs="+", default=list(MPICH))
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
        rows: list[list[object]] = [
            [name, *(row["time_us"] for row in own)] for name, own in results.items()
        ]
        for name in ("allrail", BEST) if results["allrail"][0]["p99_us"] else ():
            tails = [row["p99_us"] for row in results[name][:2]]
            rows.append([f"{name}, 99th percentile", *tails, "", "", ""])
        table(f"{title}: µs", list(SIZES), rows)
    table(f"{BEST} ÷ allrail", [*SIZES, "lead"], summary)
    main_races = [own for title, own in races.items() if title.startswith("all-reduce, 2 ranks")]
    if any(leads(results)[-1] < 1 for results in main_races):
        sys.exit("allrail's all-reduce is slower than the best MPI's")


if __name__ == "__main__":
    main()
