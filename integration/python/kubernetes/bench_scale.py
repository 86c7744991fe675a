"""Prints the time from `kubectl scale` to the first committed all-reduce at the new size."""

import statistics
import subprocess
import time

from cluster import until

ROUNDS = 5


def test_scale(namespace):
    job = namespace.start(namespace.example("elastic"))
    job.reaches(members=2)
    job.await_start(job.pods()[0])
    follow = ["kubectl", "logs", "-n", namespace.name, "--follow", "--tail=1", job.pods()[0]]
    times = {}
    size = 2
    for target in [6, 3, 2, 3, 2] * ROUNDS:
        with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as log:
            next(log.stdout)
            start = time.monotonic()
            job.scale(target)
            next(line for line in log.stdout if f" on {target} members" in line)
            times.setdefault((size, target), []).append(time.monotonic() - start)
            log.terminate()
        size = target
        until(lambda size=size: len(job.pods()) == size)
        job.reaches(members=size, restarts=0)
    print("\n| pods | median, s | longest, s |\n|---|---:|---:|")
    for (old, new), own in times.items():
        print(f"| {old} → {new} | {statistics.median(own):.2f} | {max(own):.2f} |")
