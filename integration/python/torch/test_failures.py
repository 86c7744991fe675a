"""Lost ranks, timeouts, aborts and exits."""

import os
import signal
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import _abort_process_group
from torch.nn.parallel import DistributedDataParallel
from workers import FORK, PATIENCE, RANKS, Store, finish, job, join, launch, on_every_rank, start

import allrail

SHORT = timedelta(milliseconds=300)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


# Rank 0 takes the coordinator with it.
@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_in_ddps_backward_pass_is_named(victim):
    ready = FORK.Barrier(RANKS)

    def body(rank):
        layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.1)
        for _ in range(2):
            model(torch.ones(256)).sum().backward()
        loss = model(torch.ones(256)).sum()
        ready.wait(PATIENCE)
        if rank == victim:
            layers[1].weight.register_hook(die)
        with pytest.raises(RuntimeError, match=f"rank {victim} is lost"):
            loss.backward()
        with pytest.raises(allrail.RankLostError) as caught:
            dist.barrier()
        assert caught.value.rank == victim

    job(RANKS, body, [-signal.SIGKILL * (rank == victim) for rank in range(RANKS)])


def with_the_groups_timeout(group):
    dist.all_reduce(torch.ones(1), group=group)


def with_a_timeout_set_later(_):
    dist.group.WORLD.set_timeout(SHORT)
    dist.all_reduce(torch.ones(1), async_op=True).wait()


def with_the_calls_timeout(_):
    options = dist.BarrierOptions()
    options.timeout = SHORT
    dist.group.WORLD.barrier(opts=options).wait()


@pytest.mark.parametrize(
    "call",
    [
        with_the_groups_timeout,
        with_a_timeout_set_later,
        with_the_calls_timeout,
    ],
)
def test_pytorchs_timeout_wins_and_names_the_missing_rank(call, monkeypatch):
    monkeypatch.setenv("ALLRAIL_TIMEOUT", "none")
    over = FORK.Barrier(2)

    def body(rank):
        group = dist.new_group(timeout=SHORT)
        if rank == 0:
            with pytest.raises(allrail.TimeoutError, match="after 300ms: rank 1"):
                call(group)
        over.wait(PATIENCE)

    job(2, body)


def test_pytorchs_timeout_wins_when_it_is_longer(monkeypatch):
    monkeypatch.setenv("ALLRAIL_TIMEOUT", "1ms")
    waited = FORK.Event()

    def body(rank):
        if rank == 1:
            assert waited.wait(PATIENCE)
        work = dist.barrier(async_op=True)
        if rank == 0:
            with pytest.raises(allrail.TimeoutError, match="the wait timed out"):
                work.wait(SHORT)
            waited.set()
        assert work.wait()

    job(2, body)


@on_every_rank
def test_a_monitored_barrier_names_all_who_are_missing():
    group = dist.new_group()
    for _ in range(3):
        group.monitored_barrier(timedelta(seconds=PATIENCE))
    if dist.get_rank() == 0:
        with pytest.raises(allrail.TimeoutError) as caught:
            group.monitored_barrier(SHORT, wait_all_ranks=True)
        assert caught.value.ranks == (1, 2)
    dist.barrier(group)


@on_every_rank
def test_a_receive_times_out_and_fails_its_future():
    group = dist.new_group(timeout=SHORT)
    future = dist.irecv(torch.ones(1), (dist.get_rank() + 1) % RANKS, group).get_future()
    with pytest.raises(RuntimeError, match="timed out after 300ms"):
        future.wait()


def test_abort_ends_the_calls_of_all_ranks_and_the_job_can_start_again():
    store = Store()
    waiting = FORK.Barrier(RANKS)

    def body(rank):
        join(rank, RANKS, store.client())
        work = dist.irecv(torch.ones(1), (rank + 1) % RANKS)
        waiting.wait(PATIENCE)
        aborter = threading.Thread(target=_abort_process_group if rank == 1 else None)
        aborter.start()
        with pytest.raises(allrail.AbortedError, match="rank 1 aborted"):
            work.wait()
        aborter.join()
        if rank != 1:
            dist.destroy_process_group()
        join(rank, RANKS, store.client())
        dist.barrier()

    launch(RANKS, body)


def test_a_worker_that_just_returns_has_left_in_good_order():
    store = Store()

    def body(rank):
        join(rank, RANKS, store.client())
        others = dist.new_group([1, 2])
        tensor = torch.ones(2, 1_000_000).t()
        work = dist.all_reduce(tensor, async_op=True)
        if rank != 0:
            work.wait()
            assert (tensor == RANKS).all()
            with pytest.raises(allrail.RankLeftError, match="rank 0"):
                dist.recv(torch.ones(1), 0)
            dist.barrier(others)

    launch(RANKS, body)


def test_data_loader_workers_do_no_harm():
    def body(_):
        for batch in torch.utils.data.DataLoader(range(4), num_workers=2):
            expected = 2 * batch
            dist.all_reduce(batch, async_op=True).get_future().wait()
            assert batch == expected

        def child(_):
            with pytest.raises(allrail.ClosedError, match="fork"):
                dist.barrier()
            dist.destroy_process_group()

        launch(1, child)
        dist.barrier()

    job(2, body)


PROGRAM = """
import sys, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("allrail", sys.argv[2], rank=rank, world_size=2)
dist.irecv(torch.ones(2, 2).t(), 1 - rank).get_future().then(lambda _: None)
dist.all_reduce(torch.ones(2, 2).t(), async_op=True).get_future().wait()
"""
RAISES = """
if rank == 1:
    dist.recv(torch.ones(1), 0, tag=1)
    dist.all_reduce(torch.ones(1), async_op=True).get_future()
    raise KeyError("out of data")
dist.send(torch.ones(1), 1, tag=1)
dist.recv(torch.ones(1), 1, tag=2)
"""


@pytest.mark.parametrize(("ending", "code"), [("", 0), (RAISES, 1)], ids=["returns", "raises"])
def test_a_program_exits_with_calls_open_and_no_import_of_allrail(ending, code, tmp_path):
    store = (tmp_path / "store").as_uri()
    ranks = [start(sys.executable, "-c", PROGRAM + ending, rank, store) for rank in range(2)]
    output = finish(*ranks, code=code)
    assert ("rank 1 aborted: KeyError: 'out of data'" if code else "2 ranks ready") in output
    assert code or "Traceback" not in output
