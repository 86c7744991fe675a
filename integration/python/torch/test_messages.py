"""Sends and receives."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from workers import RANKS, on_every_rank, reordered_group

import allrail


def neighbours():
    rank = dist.get_rank()
    return rank, (rank - 1) % RANKS, (rank + 1) % RANKS


@on_every_rank
def test_tags_pick_messages_in_any_order():
    rank, before, after = neighbours()
    for tag in (7, -1, 0):
        dist.send(torch.tensor([rank, tag]), after, tag=tag)
    for tag in (0, 7, -1):
        tensor = torch.zeros(2, dtype=torch.int64)
        assert dist.recv(tensor, before, tag=tag) == before
        assert tensor.tolist() == [before, tag]


@on_every_rank
def test_a_receive_from_any_rank_names_the_sender():
    # The group's ranks differ from the world's.
    for group in (None, reordered_group([2, 0, 1])):
        if dist.get_rank() != 0:
            dist.send(torch.tensor([dist.get_rank()]), 0, group)
            continue
        tensors = [torch.tensor([0]), torch.tensor([0])]
        senders = [dist.recv(tensor, group=group) for tensor in tensors]
        assert senders == [tensor.item() for tensor in tensors]
        assert sorted(senders) == [1, 2]


# The larger is more than a rank takes in ahead of its receive.
@pytest.mark.parametrize("rows", [3, 3_000_000])
@on_every_rank
def test_a_batch_passes_strided_tensors_round_a_ring(rows):
    rank, before, after = neighbours()
    table = torch.full((rows, 3), float(rank), dtype=torch.float64)
    batch = [
        dist.P2POp(dist.isend, table[:, 0], after),
        dist.P2POp(dist.irecv, table[:, 1], before),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert (table == torch.tensor([rank, before, rank])).all()


@on_every_rank
def test_an_open_receive_holds_nothing_up():
    rank, before, after = neighbours()
    late = torch.zeros(2, 2)[:, 0]
    early = torch.zeros(2, 2)[:, 0]
    waiting = dist.irecv(late, before, tag=1)
    future = waiting.get_future()

    dist.send(torch.ones(2), after, tag=2)
    dist.irecv(early, before, tag=2).get_future().wait()
    assert dist.all_reduce(early, async_op=True).get_future().wait()[0].tolist() == [RANKS] * 2
    assert not waiting.is_completed() and not future.done()
    with pytest.raises(allrail.TimeoutError, match=r"after 0\.01s"):
        waiting.wait(timedelta(milliseconds=10))

    dist.barrier()
    dist.send(torch.full((2,), rank + 1.0), after, tag=1)
    assert waiting.wait(timedelta(minutes=1))
    assert waiting.is_completed() and waiting.is_success() and future.done()
    assert late.tolist() == waiting.result()[0].tolist() == [before + 1] * 2


@on_every_rank
def test_objects_are_sent():
    rank, before, after = neighbours()
    dist.send_object_list([{"from": rank}, "text"], after)
    objects = [None, None]
    assert dist.recv_object_list(objects, before) == before
    assert objects == [{"from": before}, "text"]


@on_every_rank
def test_a_receive_of_another_size_fails_and_leaves_the_message():
    _, before, after = neighbours()
    dist.send(torch.ones(3), after)
    work = dist.irecv(torch.zeros(2), before)
    with pytest.raises(allrail.MismatchError):
        work.wait()
    assert not work.is_success() and isinstance(work.exception(), allrail.MismatchError)
    tensor = torch.zeros(3)
    dist.recv(tensor, before)
    assert tensor.tolist() == [1, 1, 1]


@on_every_rank
def test_a_tensor_may_be_given_other_data_while_it_is_being_sent():
    tensor = torch.ones(1 << 24)
    work = dist.isend(tensor, 1) if dist.get_rank() == 0 else None
    tensor.data = torch.zeros(1 << 24)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.recv(tensor, 0)
        assert tensor.min() == 1
    elif work:
        work.wait()
