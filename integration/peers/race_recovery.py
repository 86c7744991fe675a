"""Trains ResNet-18 on four ranks with a kill every 30 s: allrail, torchft on Gloo, and torchrun."""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

RANKS = 4
PERIOD = 30
PATIENCE = 120
PROGRAMS = Path(sys.executable).parent
WORKER = str(Path(__file__).with_name("recovering.py"))
LIGHTHOUSE = "127.0.0.1:29510"
# As in torchft's README, and then with its timeouts cut to what four busy ranks still stand.
LIGHTHOUSE_FLAGS = {
    "torchft": ["--join_timeout_ms=10000"],
    "torchft-tuned": ["--join_timeout_ms=1000", "--heartbeat_timeout_ms=1000"],
}


class Commit(NamedTuple):
    time: float
    process: int
    # All samples that the job's state has been trained on.
    samples: int
    members: int


def read_log(folder: Path) -> list[Commit]:
    lines = (line.split() for line in (folder / "log").read_text().split("\n")[:-1])
    return sorted(Commit(float(at), *map(int, numbers)) for at, *numbers in lines)


@contextlib.contextmanager
def running(system: str, folder: Path) -> Iterator[Callable[[], None]]:
    """Starts the job. Yields a function that restarts whatever no launcher does."""
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["TORCHFT_LIGHTHOUSE"] = f"http://{LIGHTHOUSE}"
    worker = [WORKER, system.split("-")[0], str(folder)]
    if system == "allrail":
        launcher = [str(PROGRAMS / "allrail"), "run", f"-n{RANKS}", "--min-size=1"]
        commands = [[*launcher, "--restarts=1000", sys.executable, *worker]]
    elif system == "torchrun":
        launcher = [str(PROGRAMS / "torchrun"), "--standalone", f"--nproc-per-node={RANKS}"]
        commands = [[*launcher, "--max-restarts=1000", *worker]]
    else:
        lighthouse = ["torchft_lighthouse", f"--bind={LIGHTHOUSE}", "--min_replicas=1"]
        commands = [[*lighthouse, "--quorum_tick_ms=100", *LIGHTHOUSE_FLAGS[system]]]
        commands += [[sys.executable, *worker, str(replica)] for replica in range(RANKS)]
    processes: dict[int, subprocess.Popen[bytes]] = {}
    with (folder / "output").open("w") as output:

        def start_missing() -> None:
            for index, command in enumerate(commands):
                if index not in processes or processes[index].poll() is not None:
                    processes[index] = subprocess.Popen(
                        command, stdout=output, stderr=output, env=os.environ | variables
                    )

        try:
            yield start_missing
        finally:
            for process in processes.values():
                process.terminate()
            for process in processes.values():
                process.wait()


def race(system: str, folder: Path, kills: int) -> None:
    (folder / "log").touch()
    chance = random.Random(0)
    with running(system, folder) as start_missing:

        def run_until(moment: float) -> None:
            while time.monotonic() < moment:
                start_missing()
                time.sleep(0.02)

        deadline = time.monotonic() + PATIENCE
        while sum(commit.members == RANKS for commit in read_log(folder)) < 5 * RANKS:
            if time.monotonic() > deadline:
                sys.exit(f"{system} has not started:\n{(folder / 'output').read_text()}")
            run_until(time.monotonic() + 0.2)
        # The kills lie between two calm periods, so that a drift of the machine cancels out.
        moments = [time.monotonic() + PERIOD * period for period in range(kills + 3)]
        killed_at = []
        for moment in moments[1:-2]:
            run_until(moment + chance.random())
            recent = list({commit.process for commit in read_log(folder)[-2 * RANKS :]})
            os.kill(chance.choice(recent), signal.SIGKILL)
            killed_at.append(time.monotonic())
        run_until(moments[-1])
    report(system, read_log(folder), moments, killed_at)


def report(system: str, log: list[Commit], moments: list[float], killed_at: list[float]) -> None:
    def rate(start: float, end: float) -> float:
        first, last = ([commit for commit in log if commit.time <= at][-1] for at in (start, end))
        return (last.samples - first.samples) / (last.time - first.time)

    def next_step(kill: float) -> float:
        """The time to the first step in which the killed process had no part."""
        known = {commit.process for commit in log if commit.time < kill}
        later = (commit for commit in log if commit.time > kill)
        return next(c.time for c in later if c.members < RANKS or c.process not in known) - kill

    calm = statistics.mean([rate(*moments[:2]), rate(*moments[-2:])])
    disturbed = rate(moments[1], moments[-2])
    delays = sorted(map(next_step, killed_at))
    print(
        f"| {system} | {calm:.0f} | {disturbed:.0f} | {disturbed / calm:.0%} |"
        f" {statistics.median(delays):.2f} s ({delays[0]:.2f} to {delays[-1]:.2f}) |",
        flush=True,
    )


def main() -> None:
    systems = ["allrail", *LIGHTHOUSE_FLAGS, "torchrun"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--system", choices=systems, action="append")
    arguments = parser.parse_args()
    print("| | samples/s, undisturbed | with kills | share | from a kill to the next step |")
    print("|---|---|---|---|---|")
    for system in arguments.system or systems:
        with tempfile.TemporaryDirectory() as folder:
            race(system, Path(folder), arguments.kills)


if __name__ == "__main__":
    main()
