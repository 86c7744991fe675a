"""Collectives that futures' callbacks make, beside those of the program."""

import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from workers import PATIENCE, RANKS, job, on_every_rank

import allrail


def start(value):
    """Calls of one shape, so that only their results show whether the ranks mixed them up."""
    return dist.all_reduce(torch.tensor([float(value)]), async_op=True).get_future()


@on_every_rank
def test_callbacks_at_any_depth_have_one_order_on_all_ranks():
    pace = random.Random(dist.get_rank())
    started = {}

    def tree(number, depth):
        def children(_):
            for child in (3 * number + 1, 3 * number + 2):
                tree(child, depth - 1)
            assert start(-number).wait()[0] == -number * RANKS

        future = start(number)
        # Some futures are complete by now, and run their callbacks at once.
        time.sleep(pace.choice([0, 0, 0.003]))
        started[number] = future, future.then(children) if depth else future

    for number in range(1000, 1020):
        tree(number, 2)
    dist.barrier()
    assert len(started) == 20 * 7
    for number, (future, callback) in started.items():
        callback.wait()
        assert future.value()[0] == number * RANKS


def test_a_call_that_is_held_back_neither_blocks_nor_is_lost_by_closing():
    def body(rank):
        # Rank 1 has yet to make the first call, so rank 0's callback cannot have run.
        go = threading.Event()
        values = torch.ones(2, 3).t()
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
            go.set()
        start(1).then(lambda _: go.wait())
        held = dist.all_reduce(values, async_op=True)
        if rank == 0:
            refused = dist.broadcast(values, group_src=7, async_op=True)
            assert not held.is_completed()
            dist.send(torch.zeros(1), 1)
            go.set()
        dist.destroy_process_group()
        held.wait()
        assert values.eq(2).all()
        if rank == 0:
            with pytest.raises(allrail.InvalidError, match="7"):
                refused.wait()
        dist.init_process_group("allrail", store=dist.HashStore(), rank=0, world_size=1)

    job(2, body)


@pytest.mark.parametrize("late", range(RANKS))
@on_every_rank
def test_a_callback_that_is_attached_after_the_next_call_comes_after_it(late):
    if dist.get_rank() == late:
        time.sleep(0.1)
    first = start(0)
    values = torch.ones(1)
    second = dist.all_reduce(values, async_op=True)
    if dist.get_rank() == late:
        first.wait()
    third = first.then(lambda _: (second.wait(), start(100).wait()))
    assert (third.wait()[1][0], values) == (100 * RANKS, RANKS)


def test_a_callback_that_waits_for_a_call_behind_it_ends_the_job_with_the_reason():
    def body(rank):
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
            with pytest.raises(RuntimeError, match="must not wait for a later collective"):
                start(1).wait()
                dist.new_group(timeout=timedelta(seconds=PATIENCE)).barrier().wait()
            return
        later = []
        stuck = start(1).then(lambda _: later[0].wait())
        later.append(start(2))
        dist.send(torch.zeros(1), 1)
        with pytest.raises(RuntimeError, match="must not wait for a later collective"):
            stuck.wait()

    job(2, body, seconds=5)


def test_a_callback_that_races_with_the_program_in_another_group_is_a_mismatch():
    def body(rank):
        other = dist.new_group()

        def reduce(value):
            dist.all_reduce(torch.tensor([value]), group=other)

        with pytest.raises(RuntimeError, match="gave the shape"):
            future = start(1)
            future.wait()
            if rank == 0:
                reduce(1.0)
            future.then(lambda _: reduce(100.0)).wait()

    job(2, body)
