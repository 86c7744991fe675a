"""More unfinished calls than a job can hold."""

import warnings

import pytest
import torch
import torch.distributed as dist
from workers import FORK, PATIENCE, job

import allrail

LIMIT = 8192


@pytest.mark.parametrize("last", ["queued", "blocking", "message"])
def test_a_call_waits_behind_collectives(last):
    is_full = FORK.Event()

    def body(rank):
        assert rank == 0 or is_full.wait(PATIENCE)
        values = torch.ones(LIMIT + 100)
        for value in values[:LIMIT]:
            dist.all_reduce(value, async_op=True)
        is_full.set()
        for value in values[LIMIT:]:
            if last == "message":
                (dist.recv if rank else dist.send)(value.fill_(2 - rank), 1 - rank)
            else:
                dist.all_reduce(value, async_op=last == "queued")
        dist.barrier()
        assert (values == 2).all()

    job(2, body)


def test_a_long_wait_for_room_is_explained(monkeypatch):
    monkeypatch.setattr("allrail.torch._room._WARNING_SECONDS", 0.01)
    has_warned = FORK.Event()

    def body(rank):
        said = []
        warnings.showwarning = lambda text, *_: (said.append(str(text)), has_warned.set())
        assert rank == 0 or has_warned.wait(PATIENCE)
        for _ in range(LIMIT + 1):
            dist.barrier(async_op=True)
        dist.barrier()
        assert rank == 1 or f"times out: {LIMIT} calls are unfinished" in said[0]

    job(2, body)


def test_a_call_behind_nothing_but_messages_is_refused():
    def body(rank):
        works = [dist.irecv(torch.zeros(1), 1) for _ in range(LIMIT * (rank == 0))]
        if rank == 0:
            with pytest.raises(allrail.LimitError, match=str(LIMIT)):
                dist.send(torch.ones(1), 1)
        is_refused.wait(PATIENCE)
        for _ in range(LIMIT * rank):
            dist.send(torch.ones(1), 0)
        assert all(work.result()[0] == 1 for work in works)
        dist.barrier()

    is_refused = FORK.Barrier(2)
    job(2, body)
