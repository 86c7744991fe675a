"""Measures recovery from a kill, a job of 128 ranks, and the admission of thousands."""

import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

RELEASE = Path(sys.argv[1])
ALLRAIL = RELEASE / "allrail"
KILLS = 25
DESCRIPTORS = 1024
RECOVERY_LIMIT = 0.25
ADMISSION_LIMIT = 10
Process = subprocess.Popen[str]
misses: list[str] = []


@contextmanager
def running(*command: object, **variables: str) -> Iterator[Process]:
    pipe = subprocess.PIPE
    environment = os.environ | {"ALLRAIL_PROGRESS": "off"} | variables
    with Process(
        list(map(str, command)), env=environment, stdin=pipe, stdout=pipe, text=True
    ) as it:
        try:
            yield it
        finally:
            it.kill()


def line(process: Process) -> list[str]:
    assert process.stdout
    return str(process.stdout.readline()).split() or sys.exit("a process has ended")


def reduced_at(members: list[Process]) -> float:
    """When the last member finished its first all-reduce at a size of `len(members)`."""
    times = []
    for member in members:
        while (words := line(member))[0] != str(len(members)):
            pass
        times.append(float(words[1]))
    return max(times)


def recoveries(transport: str) -> list[float]:
    with ExitStack() as stack:
        state = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "state"
        flags = ["--quiet", "--listen", "127.0.0.1:0", "--state", state]
        coordinator = stack.enter_context(running(ALLRAIL, "coordinator", *flags))
        variables = {
            "ALLRAIL_COORDINATOR": line(coordinator)[-1],
            "ALLRAIL_MIN_SIZE": "7",
            "ALLRAIL_MAX_SIZE": "8",
            "ALLRAIL_TRANSPORT": transport,
        }
        members: list[Process] = []
        times = []
        for _ in range(KILLS):
            while len(members) < 8:
                members.append(stack.enter_context(running(RELEASE / "puppet", **variables)))
                print("steps", file=members[-1].stdin, flush=True)
            reduced_at(members)
            time.sleep(random.uniform(0.1, 0.2))
            victim = members.pop(random.randrange(8))
            killed_at = time.time()
            victim.kill()
            times.append(reduced_at(members) - killed_at)
        return times


def wide_job(transport: str) -> float:
    """Seconds for 128 ranks to start, make checked all-reduces and end.

    Only the launcher may raise its limit on open files. It needs five for each rank.
    """
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    command = [ALLRAIL, "bench", "--ranks", "128", "--transport", transport, "--sizes", "8,1M"]
    start = time.monotonic()
    subprocess.run(
        [*map(str, command), "--iterations", "2"],
        stdout=subprocess.DEVNULL,
        env=os.environ | {"ALLRAIL_PROGRESS": "off"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, most)),
        check=True,
    )
    return time.monotonic() - start


def main() -> None:
    print("| | shm | tcp |\n|---|---:|---:|")
    runs = [recoveries(transport) for transport in ("shm", "tcp")]
    for title, pick in (("median", statistics.median), ("longest", max)):
        cells = " | ".join(f"{1000 * pick(times):.0f}" for times in runs)
        print(f"| from a kill to the next all-reduce, {title}, ms | {cells} |")
    if max(map(max, runs)) > RECOVERY_LIMIT:
        misses.append("recovery")
    cells = " | ".join(f"{wide_job(transport):.1f}" for transport in ("shm", "tcp"))
    print(f"| 128 ranks with {DESCRIPTORS:,} descriptors start, reduce and end, s | {cells} |")

    print("\n| job | members | admitted, s | coordinator's memory, MiB | its traffic, MiB |")
    print("|---|---:|---:|---:|---:|")
    for kind in ("fixed", "elastic"):
        for size in (256, 1024, 4096):
            output = subprocess.check_output([RELEASE / "crowd", ALLRAIL, kind, str(size)])
            seconds, kib, traffic = map(float, output.split())
            figures = f"{seconds:.2f} | {kib / 2**10:.0f} | {traffic / 2**20:.1f}"
            print(f"| {kind} | {size:,} | {figures} |", flush=True)
            if seconds > ADMISSION_LIMIT:
                misses.append("admission")
    if misses:
        sys.exit(f"too slow: {', '.join(misses)}")


if __name__ == "__main__":
    main()
