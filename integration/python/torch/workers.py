"""Ranks for tests. They are forked, since importing PyTorch would cost each of them seconds."""

import atexit
import faulthandler
import functools
import inspect
import multiprocessing.connection
import multiprocessing.util
import os
import signal
import socket
import subprocess
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP imports this on first use.
import torch.distributed as dist

# Only a hang takes this long.
PATIENCE = 120
RANKS = 3
FORK = multiprocessing.get_context("fork")
_never_freed = []

# A shell starts a background command with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# OpenMP's threads would not survive a fork.
torch.set_num_threads(1)
# PyTorch rebuilds its thread pool after a fork, and crashes if two autograd threads do so at once.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

if torch.__version__ < "2.13":
    dist.all_gather_single = dist.all_gather_into_tensor
    dist.reduce_scatter_single = dist.reduce_scatter_tensor


def premultiplied_sum(factor):
    return torch._C._distributed_c10d._make_nccl_premul_sum(factor)


def reordered_group(ranks, **options):
    """A group whose ranks are in this order, if PyTorch allows that."""
    if "sort_ranks" in inspect.signature(dist.new_group).parameters:
        options["sort_ranks"] = False
    return dist.new_group(ranks, **options)


def join(rank, size, store, backend="allrail", seconds=PATIENCE):
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


class Store:
    """A TCP store's server on loopback, which outlives the ranks as torchrun's does."""

    def __init__(self):
        # In a process of its own, since its thread would make this one unsafe to fork.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            server = FORK.Process(target=self.serve, args=(listener,), daemon=True)
            server.start()
        multiprocessing.util.Finalize(self, server.kill)

    def serve(self, listener):
        options = {"master_listen_fd": listener.fileno(), "use_libuv": torch.__version__ >= "2.8"}
        _server = dist.TCPStore("127.0.0.1", self.port, is_master=True, **options)
        multiprocessing.parent_process().join()

    def client(self):
        return dist.TCPStore("127.0.0.1", self.port, timeout=timedelta(seconds=PATIENCE))


class Workers:
    """Processes that each run `body(rank, pipe)`."""

    def __init__(self, size, body):
        def run(rank, pipe):
            # Shows where it hangs, just before the test gives up.
            faulthandler.register(signal.SIGALRM, sys.__stderr__)
            signal.alarm(PATIENCE - 5)
            # Gloo would listen on whatever the host's name resolves to.
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            body(rank, pipe)

        self.pipes = []
        self.processes = []
        for rank in range(size):
            ours, theirs = FORK.Pipe()
            self.processes.append(FORK.Process(target=run, args=(rank, theirs)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


def launch(size, body, codes=None):
    """Runs `body(rank)` in fresh processes, which must exit with `codes`, or else all with 0."""
    workers = Workers(size, lambda rank, _: body(rank))
    try:
        for process in workers.processes:
            process.join(PATIENCE)
        assert [process.exitcode for process in workers.processes] == (codes or [0] * size)
    finally:
        workers.stop()


def job(size, body, codes=None, **options):
    """The same, with a default group around `body`."""
    store = Store()

    def run(rank):
        join(rank, size, store.client(), **options)
        body(rank)
        # In an old PyTorch, freeing a Gloo group can hang: it joins threads that wait for the GIL.
        _never_freed.extend(dist.distributed_c10d._world.pg_map)
        dist.destroy_process_group()

    launch(size, run, codes)


class World:
    """Three ranks that the tests share, until one of those fails."""

    def __init__(self):
        self.tests = []
        self.workers = None

    def run(self, index, arguments):
        if self.workers is None:
            self.store = Store()
            self.workers = Workers(RANKS, self.serve)
            # Ahead of multiprocessing, which would wait for them.
            atexit.register(self.workers.stop)
        waiting = {pipe: rank for rank, pipe in enumerate(self.workers.pipes)}
        try:
            for pipe in waiting:
                pipe.send((index, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE)
                assert ready, f"ranks {list(waiting.values())} hang"
                rank = waiting.pop(ready[0])
                if failure := ready[0].recv():
                    pytest.fail(f"on rank {rank}:\n{failure}", pytrace=False)
        except BaseException:
            self.workers.stop()
            self.workers = None
            raise

    def serve(self, rank, pipe):
        join(rank, RANKS, self.store.client())
        while True:
            signal.alarm(0)
            index, arguments = pipe.recv()
            signal.alarm(PATIENCE - 5)
            try:
                self.tests[index](**arguments)
                dist.barrier()
                pipe.send(None)
            except BaseException:
                pipe.send(traceback.format_exc())


_world = World()


def on_every_rank(test):
    """Makes a test run on each rank of the shared world."""
    index = len(_world.tests)
    _world.tests.append(test)
    return functools.wraps(test)(lambda **arguments: _world.run(index, arguments))


def start(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([str(word) for word in command], **pipes, **options)


def finish(*processes, code=0):
    """The output of these processes, which must exit with `code`."""
    try:
        output = "".join(process.communicate(timeout=2 * PATIENCE)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()  # Killing torchrun would leave its workers behind.
    assert [process.returncode for process in processes] == [code] * len(processes), output
    return output


TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
