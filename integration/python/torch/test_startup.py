"""Finding the other ranks through PyTorch's store."""

import json
import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ports import free_port
from workers import FORK, PATIENCE, RANKS, Store, job, join, launch

import allrail
from allrail.torch import _addresses


def check_sum(*_):
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == dist.get_world_size()


@pytest.mark.parametrize("scheme", ["env", "tcp", "file"])
def test_each_init_method_whatever_an_outer_launcher_has_set(scheme, tmp_path):
    port = free_port()
    method = {"env": "env://", "tcp": f"tcp://127.0.0.1:{port}", "file": f"file://{tmp_path}/store"}

    def body(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(ALLRAIL_RANK="5", ALLRAIL_WORLD_SIZE="9", ALLRAIL_STANDALONE="0")
        os.environ.update(ALLRAIL_TOKEN=f"token {rank}", ALLRAIL_JOB=f"job {rank}")
        os.environ.update(ALLRAIL_COORDINATOR=f"127.0.0.1:{port}")
        dist.init_process_group("allrail", method[scheme], rank=rank, world_size=RANKS)
        check_sum()
        dist.destroy_process_group()

    launch(RANKS, body)


@pytest.mark.parametrize("delays", [(0, 1, 2), (2, 1, 0), (0, 0, 0)], ids=str)
def test_starting_again_at_once_whichever_rank_is_late(delays):
    port = free_port()

    def body(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        for _ in range(15):
            dist.init_process_group("allrail", rank=rank, world_size=RANKS)
            check_sum()
            if torch.__version__ >= "2.10":
                dist.barrier(dist.new_group(backend="gloo"))
            time.sleep(0.03 * delays[rank])
            dist.destroy_process_group()
        if rank == 0:
            # Nobody has come back, so the port becomes free.
            for thread in threading.enumerate():
                if thread.name == "allrail-linger":
                    thread.join()
            socket.create_server(("127.0.0.1", port)).close()

    launch(RANKS, body)


def test_a_world_of_one():
    job(1, check_sum)


def test_starting_again_on_one_store_leaks_nothing():
    store = Store()

    def body(rank):
        client = store.client()
        counts = []
        for _ in range(8):
            join(rank, RANKS, client)
            dist.all_reduce(
                torch.ones(1), group=dist.new_group(), async_op=True
            ).get_future().wait()
            check_sum()
            dist.destroy_process_group()
            for thread in threading.enumerate():
                if thread.name == "allrail-linger":
                    thread.join()
            counts.append((len(os.listdir("/proc/self/fd")), threading.active_count()))
        assert counts[-1] == counts[1]

    launch(RANKS, body)


class Watched(dist.Store):
    """A store that shows what is set in it to `watcher`, afterwards."""

    def __init__(self, inner, watcher):
        super().__init__()
        self.inner = inner
        self.watcher = watcher

    def set(self, key, value):
        self.inner.set(key, value)
        self.watcher(value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)

    def check(self, keys):
        return self.inner.check(keys)


@pytest.mark.parametrize("first", [0, 1])
def test_leftovers_of_a_killed_attempt_do_no_harm(first):
    store = Store()
    misled = FORK.Event()

    def killed(rank):
        join(rank, 2, store.client())
        dist.barrier()
        both.wait(PATIENCE)
        os.kill(os.getpid(), signal.SIGKILL)

    def again(rank):
        # One rank has the store to itself until it has acted on what it found there.
        assert rank == first or misled.wait(PATIENCE)
        watched = Watched(store.client(), lambda _: misled.set())
        join(rank, 2, watched)
        check_sum()

    both = FORK.Barrier(2)
    launch(2, killed, [-signal.SIGKILL] * 2)
    launch(2, again)


def listening():
    """The IP addresses of this process's listening sockets, as the kernel prints them."""
    sockets = {os.path.realpath(path).split("/")[-1] for path in Path("/proc/self/fd").iterdir()}
    tables = [Path(f"/proc/self/net/{name}") for name in ("tcp", "tcp6")]
    rows = [row.split() for table in tables if table.exists() for row in table.open()]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


def test_one_host_stays_on_loopback_and_keeps_its_token_quiet(capfd, tmp_path):
    store = Store()

    def keep(value):
        if b"token" in value:
            (tmp_path / "token").write_text(json.loads(value)["token"])

    def body(rank):
        watched = Watched(store.client(), keep)
        join(rank, 2, watched)
        assert listening() == {"0100007F"}
        assert (tmp_path / "token").read_text() not in str(os.environ)

    launch(2, body)
    token = (tmp_path / "token").read_text()
    output = "".join(capfd.readouterr())
    assert len(token) == 64 and "ranks ready" in output and token not in output


@pytest.mark.parametrize(("present", "missing"), [(0, "ranks 1, 2"), (1, "rank 0")])
def test_start_up_times_out_and_says_who_did_not_come(present, missing):
    def body(_):
        with pytest.raises(allrail.TimeoutError, match=rf"0\.2s: {missing} did not come"):
            join(present, RANKS, dist.HashStore(), seconds=0.2)
        # PyTorch is still able to start.
        join(0, 1, dist.HashStore())
        check_sum()

    launch(1, body)


def test_allrail_listen_picks_the_coordinators_address(monkeypatch):
    host = _addresses.this_host(None)
    monkeypatch.setenv("ALLRAIL_LISTEN", "[::1]")
    assert _addresses.choose(host, [host]) == "::1"
    monkeypatch.setenv("ALLRAIL_LISTEN", "eth1=10.0.0.1, Control=127.0.0.9:7000")
    assert _addresses.choose(host, [host]) == "127.0.0.9"
    monkeypatch.setenv("ALLRAIL_LISTEN", "0.0.0.0")
    assert _addresses.choose(host, [host]) == "127.0.0.1"
    monkeypatch.setenv("ALLRAIL_LISTEN", "eth0")
    with pytest.raises(allrail.InvalidError, match="expected an IP address"):
        _addresses.choose(host, [host])
