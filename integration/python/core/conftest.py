"""Jobs for the tests: ranks on threads of this process, and ranks in processes of their own."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import allrail
from allrail import _native

HANG = 60
"""Seconds after which something counts as hung."""


@pytest.fixture
def settings():
    """The settings of a job whose coordinator has a free port."""
    coordinator = _native.Coordinator("127.0.0.1", "secret")
    yield {
        "coordinator": coordinator.address,
        "standalone": True,
        "token": "secret",
        "progress": "off",
        "startup_timeout": HANG,
        "timeout": HANG,
    }
    coordinator.close(0)


@pytest.fixture
def worlds(settings):
    """The three ranks of a job."""
    worlds = allrail.connect_node(1, [10, 20, 30], **settings)
    yield worlds
    for world in worlds:
        with contextlib.suppress(allrail.Error):
            world.close()


@pytest.fixture
def each(worlds):
    """Runs a function on every rank at once."""

    def run(function):
        with ThreadPoolExecutor(len(worlds)) as pool:
            for result in [pool.submit(function, world) for world in worlds]:
                result.result()

    return run


class Rank:
    """A script in a process group of its own."""

    def __init__(self, script, variables):
        prelude = (
            "import allrail, numpy, os, signal, sys, threading\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-c", prelude + textwrap.dedent(script)],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        self._lines = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self._lines.put(line.rstrip())
        self._lines.put(None)

    def line(self):
        """The next line that it prints, or None after the last."""
        return self._lines.get(timeout=HANG)

    def status(self):
        return self.process.wait(HANG)

    def end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.stdin.close()
        self.process.wait()


@pytest.fixture
def start(settings):
    """Starts a script as rank 1 of two. Only the test's own limit ends its waits."""
    ranks = []

    def run(script, **changes):
        patient = {"timeout": "none", "startup_timeout": "1h", "rank": 1, "world_size": 2}
        values = (settings | patient | changes).items()
        ranks.append(Rank(script, {f"ALLRAIL_{key.upper()}": str(value) for key, value in values}))
        return ranks[-1]

    yield run
    for rank in ranks:
        rank.end()


@pytest.fixture
def pair(start, settings):
    """Starts a script as rank 1, connected as `world`. Gives this process's rank 0, and that."""
    worlds = []

    def run(script, **changes):
        other = start("world = allrail.connect()\n" + textwrap.dedent(script), **changes)
        worlds.append(allrail.connect(rank=0, world_size=2, **settings | changes))
        return worlds[-1], other

    yield run
    for world in worlds:
        with contextlib.suppress(allrail.Error):
            world.close()
