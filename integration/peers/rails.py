"""Measures how much of two rate-limited rails is used, and how soon a dead rail is reported.

Three network namespaces stand for hosts, so it needs root and iproute2.
"""

import argparse
import contextlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

HOSTS = 3
BYTES = 32 << 20
# Mbit/s on each rail, and the share of their sum that must be reached.
CASES = [((200,), 0.0), ((200, 200), 0.90), ((200, 50), 0.85), ((200, 2), 0.0)]

GLOO = f"""
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
values = torch.ones({BYTES} // 4)
dist.all_reduce(values)
start = time.perf_counter()
for _ in range(3):
    dist.all_reduce(values)
dist.barrier()
print('{{"time_us": %f, "wrong": 0}}' % ((time.perf_counter() - start) / 3 * 1e6))
dist.destroy_process_group()
"""


def inside(host: int, *command: str) -> list[str]:
    """Wraps `command` to run on `host`. The namespace after the last host holds the bridges."""
    return ["ip", "netns", "exec", f"allrail-{os.getpid()}-{host}", *command]


def on(host: int, line: str) -> None:
    subprocess.run(inside(host, *line.split()), check=True)


@contextlib.contextmanager
def cluster(rates: Sequence[int]) -> Iterator[None]:
    names = [inside(host)[3] for host in range(HOSTS + 1)]
    try:
        for host, name in enumerate(names):
            subprocess.run(["ip", "netns", "add", name], check=True)
            on(host, "ip link set lo up")
        for rail, rate in enumerate(rates):
            on(HOSTS, f"ip link add net{rail} up type bridge")
            for host in range(HOSTS):
                port = f"p{rail}{host} up master net{rail}"
                on(HOSTS, f"ip link add {port} type veth peer name r{rail} netns {names[host]}")
                on(host, f"ip address add 10.0.{rail}.{host + 1}/24 dev r{rail}")
                on(host, f"ip link set r{rail} up")
                # With a burst below 64 KiB the shaper cuts up every offloaded packet, which
                # takes more than a core at these rates.
                on(
                    host,
                    f"tc qdisc add dev r{rail} root tbf rate {rate}mbit burst 96k latency 50ms",
                )
        time.sleep(1.2)  # The kernel takes up to a second to report a carrier.
        yield
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@contextlib.contextmanager
def ranks(
    command: list[str], hosts: int = HOSTS, /, **variables: str
) -> Iterator[list[subprocess.Popen[str]]]:
    shared = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": str(hosts)}
    shared |= {**os.environ, **shared, "ALLRAIL_TOKEN": secrets.token_hex(), **variables}
    pipe = subprocess.PIPE
    started = [
        subprocess.Popen(
            inside(rank, *command),
            env={**shared, "RANK": str(rank)},
            text=True,
            stdout=pipe,
            stderr=pipe,
        )
        for rank in range(hosts)
    ]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()


def megabits(command: list[str], hosts: int = HOSTS, /, **variables: str) -> float:
    """Runs one measurement, and returns its bus bandwidth."""
    with ranks(command, hosts, **variables) as started:
        outputs = [process.communicate(timeout=300) for process in started]
        if any(process.returncode for process in started):
            sys.exit(f"{command[0]} failed: {outputs}")
    time_us: float = json.loads(outputs[0][0])["time_us"]
    return 8 * BYTES * 2 * (hosts - 1) / hosts / time_us


def seconds_to_leave(allrail: str) -> float:
    """The time from silencing a rail to the log line about it, which allrail delays by 0.15 s."""
    command = [allrail, "bench", "--sizes", "1M", "--iterations", "1000000"]
    with ranks(command) as started:
        assert started[0].stderr
        lines = iter(started[0].stderr.readline, "")
        next(line for line in lines if "ranks ready" in line)
        time.sleep(1)
        on(HOSTS, "ip link set p10 nomaster")
        start = time.monotonic()
        next(line for line in lines if "lost rail tcp:r1" in line)
        took = time.monotonic() - start
    on(HOSTS, "ip link set p10 master net1")
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allrail", required=True, help="the allrail command")
    parser.add_argument("--python", help="a Python with PyTorch, to measure Gloo too")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ours = [arguments.allrail, "bench", "--json", "--sizes", str(BYTES), "--iterations", "3"]
    print(
        "| rails, Mbit/s | allrail, Mbit/s | of the line rate | Gloo, Mbit/s | of the line rate |"
    )
    print("|---|---:|---:|---:|---:|")
    missed = False
    for rates, target in CASES:
        with cluster(rates):
            speeds = [statistics.median(megabits(ours) for _ in range(arguments.rounds))]
            if arguments.python and target:
                speeds.append(megabits([arguments.python, "-c", GLOO], GLOO_SOCKET_IFNAME="r0,r1"))
        cells = [f"{speed:.0f} | {speed / sum(rates):.1%}" for speed in speeds] + ["|"]
        print(f"| {' + '.join(map(str, rates))} | {cells[0]} | {cells[1]} |", flush=True)
        missed |= speeds[0] < target * sum(rates)
    with cluster((200, 200)):
        times = [seconds_to_leave(arguments.allrail) for _ in range(arguments.rounds)]
    print(f"\nA silenced rail is named after {min(times):.2f} to {max(times):.2f} s.")
    if missed:
        sys.exit("allrail leaves too much of the rails unused")


if __name__ == "__main__":
    main()
