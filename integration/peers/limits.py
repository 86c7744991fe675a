"""Measures memory, idle CPU and the time to notice a lost rank, with real processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20
Rank = subprocess.Popen[str]


def tell(ranks: list[Rank], line: str) -> None:
    for rank in ranks:
        assert rank.stdin
        print(line, file=rank.stdin, flush=True)


def expect(ranks: list[Rank], start: str) -> None:
    for rank in ranks:
        assert rank.stdout
        if not (answer := rank.stdout.readline()).startswith(start):
            sys.exit(f"expected {start!r}, got {answer!r}")


@contextmanager
def job(size: int, transport: str) -> Iterator[list[Rank]]:
    """Starts and connects puppets, which are ranks that take commands on their input."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | {
        "ALLRAIL_COORDINATOR": f"127.0.0.1:{port}",
        "ALLRAIL_WORLD_SIZE": str(size),
        "ALLRAIL_TRANSPORT": transport,
    }
    pipe = subprocess.PIPE
    ranks = [
        Rank(
            [sys.argv[1]],
            env=shared | {"ALLRAIL_RANK": str(rank)},
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        tell(ranks, "connect")
        expect(ranks, "ok")
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def extra_mib(transport: str) -> float:
    """The highest resident memory of any of 8 ranks, less its two buffers, at any size."""
    most = 0.0
    for size, calls in [(8, 20_000), (64 << 10, 200), (MIB, 50), (64 * MIB, 2), (512 * MIB, 2)]:
        with job(8, transport) as ranks:
            # One rank comes late, so that the others' data has to wait somewhere.
            tell(ranks[1:], f"reduce {size // 4} {calls}")
            time.sleep(0.5)
            tell(ranks[:1], f"reduce {size // 4} {calls}")
            expect(ranks, "ok")
            for rank in ranks:
                status = Path(f"/proc/{rank.pid}/status").read_text()
                peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
                most = max(most, (peak - 2 * size) / MIB)
    return most


def cpu_seconds(rank: Rank) -> float:
    threads = Path(f"/proc/{rank.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def waiting_percent(transport: str, size: int) -> float:
    """The CPU that rank 0, with the coordinator, uses while it waits 10 s for its peers."""
    with job(size, transport) as ranks:
        before = cpu_seconds(ranks[0])
        tell(ranks[:1], "barrier")
        time.sleep(10)
        return (cpu_seconds(ranks[0]) - before) / 10 * 100


def seconds_to_notice(transport: str) -> float:
    """The longest that any survivor of 4 busy ranks takes to name one that is killed."""
    longest = 0.0
    for victim in [0, 2] * 5:
        with job(4, transport) as ranks:
            tell(ranks, "reduce 20000 1000000000")
            time.sleep(0.2)
            start = time.monotonic()
            ranks[victim].kill()
            expect(ranks[:victim] + ranks[victim + 1 :], f"RankLost [{victim}]")
            longest = max(longest, time.monotonic() - start)
    return longest


def seconds_to_warn(transport: str) -> float:
    """The longest until a warning names one of 4 busy ranks that is stopped."""
    longest = 0.0
    for victim, witness in [(0, 1), (2, 0)]:
        with job(4, transport) as ranks:
            tell(ranks, "reduce 20000 1000000000")
            time.sleep(0.2)
            start = time.monotonic()
            ranks[victim].send_signal(signal.SIGSTOP)
            log = ranks[witness].stderr
            assert log
            next(line for line in log if f"rank {victim} has sent no heartbeat" in line)
            longest = max(longest, time.monotonic() - start)
    return longest


def main() -> None:
    rails = ["shm", "tcp"]
    rows = [
        ("memory beyond the buffers, MiB", 64, [extra_mib(rail) for rail in rails]),
        ("CPU while waiting, % of a core", 2, [waiting_percent(rail, 2) for rail in rails]),
        ("the same among 8 ranks", 2, [waiting_percent(rail, 8) for rail in rails]),
        ("a killed rank is named, s", 1, [seconds_to_notice(rail) for rail in rails]),
        ("a stopped rank is named in a warning, s", 11, [seconds_to_warn(rail) for rail in rails]),
    ]
    print("| | shm | tcp | limit |\n|---|---:|---:|---:|")
    for name, limit, (shm, tcp) in rows:
        print(f"| {name} | {shm:.3g} | {tcp:.3g} | {limit} |")
    if any(max(figures) > limit for _, limit, figures in rows):
        sys.exit("a limit is exceeded")


if __name__ == "__main__":
    main()
