"""Compares the RDMA rail with perftest on one cable, in alternating runs in the QEMU guest."""

import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

ROUNDS = 3
BYTES = 8 << 20
MIB = 1 << 20
# perftest's default queue depth, and the depth that allrail uses.
SET_UPS = ["", "-t 8 -Q 1"]


def pair(commands: list[list[str]], variables: list[dict[str, str]]) -> str:
    """Runs one process at each end of the cable, and returns what both printed."""
    started = []
    for command, own in zip(commands, variables, strict=True):
        pipe = subprocess.PIPE
        started.append(subprocess.Popen(command, env=os.environ | own, stdout=pipe, text=True))
        time.sleep(1)  # perftest's client does not wait for its server.
    output = "".join(process.communicate(timeout=200)[0] for process in started)
    if any(process.returncode for process in started):
        sys.exit(f"{commands[0]} failed:\n{output}")
    return output


def perftest(tool: str, flags: str, column: int) -> float:
    command = [tool, "-x", "1", "-F", *flags.split()]
    output = pair([[*command, "-d", "rxe1"], [*command, "-d", "rxe0", "127.0.0.1"]], [{}, {}])
    rows = [line.split() for line in output.splitlines() if line.strip()[:1].isdigit()]
    return float(rows[-1][column])


def allrail(flags: str) -> Any:
    shared = {"WORLD_SIZE": "2", "ALLRAIL_PROGRESS": "off", "ALLRAIL_TRANSPORT": "rdma"}
    shared["ALLRAIL_LINK_TIMEOUT"] = "5s"
    variables = [shared | {"RANK": str(rank), "ALLRAIL_RAILS": f"rxe{rank}"} for rank in (0, 1)]
    return json.loads(pair([[sys.argv[1], "bench", "--json", *flags.split()]] * 2, variables))


def main() -> None:
    bandwidths = []
    latencies = []
    exchanges = []
    rows: dict[str, list[Any]] = {"heap": [], "registered": []}
    for _ in range(ROUNDS):
        best = max(perftest("ib_write_bw", f"-s 262144 -n 256 -N {own}", 3) for own in SET_UPS)
        bandwidths.append(best * MIB / 1e6)
        for kind, runs in rows.items():
            runs.append(allrail(f"broadcast --sizes {BYTES} --iterations 8 --buffers {kind}"))
        latencies.append(perftest("ib_write_lat", "-s 8 -n 2000", 5))
        exchanges.append(allrail("all-reduce --sizes 8 --iterations 2000")["time_us"])

    theirs = statistics.median(bandwidths)
    print("| one way | MB/s | of `ib_write_bw` | work requests per MiB | KiB copied per MiB |")
    print("|---|---:|---:|---:|---:|")
    print(f"| `ib_write_bw` | {theirs:.1f} | | 4 | 0 |")
    for kind, runs in rows.items():
        ours = statistics.median(run["algbw_gbps"] for run in runs) * 1e3
        mib = sum(run["iterations"] for run in runs) * BYTES / MIB
        requests = sum(run["rdma_work_requests"] for run in runs) / mib
        copied = sum(run["rdma_copied_bytes"] for run in runs) / mib / 1024
        cells = f"{ours:.1f} | {ours / theirs:.0%} | {requests:.0f} | {copied:.0f}"
        print(f"| allrail, {kind} buffers | {cells} |")
    print("\n| 8 bytes | µs |\n|---|---:|")
    print(f"| `ib_write_lat`, one way | {statistics.median(latencies):.0f} |")
    print(f"| allrail, all-reduce | {statistics.median(exchanges):.0f} |")


if __name__ == "__main__":
    main()
