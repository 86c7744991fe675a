"""Sends and receives of device tensors."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from cases import same
from devices import DEVICE, late, pieces_of, stalled
from workers import PATIENCE, RANKS, job, on_every_rank

import allrail


def values(rank, count=20, salt=0):
    return torch.arange(float(count)) + 100 * rank + 1000 * salt


@pytest.mark.parametrize("count", [0, 1, 8, 21])
@on_every_rank
def test_a_ring_of_messages(count):
    rank = dist.get_rank()
    before, after = (rank - 1) % RANKS, (rank + 1) % RANKS
    out = late(torch.zeros(count, 2))[:, 0]
    sent = late(values(rank, count))
    with pieces_of(32):
        batch = [dist.P2POp(dist.irecv, out, before), dist.P2POp(dist.isend, sent, after)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    same(out, values(before, count))


@on_every_rank
def test_many_unmatched_messages_hold_no_slots_and_keep_their_order():
    rank = dist.get_rank()
    peers = [peer for peer in range(RANKS) if peer != rank]
    keys = [(peer, salt) for peer in peers for salt in range(12)]
    outs = {key: late(torch.zeros(20)) for key in keys}
    with pieces_of(32):
        # The last to be sent are the first to be received.
        works = [dist.isend(late(values(rank, salt=s)), peer, tag=s // 4) for peer, s in keys]
        for tag in 2, 1, 0:
            ours = [key for key in keys if key[1] // 4 == tag]
            for work in [dist.irecv(outs[key], key[0], tag=tag) for key in ours]:
                work.wait()
        for work in works:
            work.wait()
    same(outs, {(peer, salt): values(peer, salt=salt) for peer, salt in keys})


@on_every_rank
def test_a_receive_from_any_rank():
    with pieces_of(32):
        if rank := dist.get_rank():
            dist.send(late(values(rank)), 0)
            return
        out = late(torch.zeros(20))
        for _ in range(RANKS - 1):
            sender = dist.recv(out)
            same(out, values(sender))


@on_every_rank
def test_a_sender_whose_device_is_busy_holds_up_no_other_message():
    rank = dist.get_rank()
    first, second = late(values(rank)), late(values(rank))
    if rank == 1:
        with stalled():
            work = dist.isend(first.copy_(second), 0)
            marker = torch.accelerator.current_stream(DEVICE).record_event()
            dist.barrier()
            dist.barrier()
            assert not marker.query()
    else:
        work = dist.irecv(first, 1) if rank == 0 else None
        dist.barrier()
        dist.recv(second, 2) if rank == 0 else dist.send(second, 0)
        dist.barrier()
    if work is not None:
        work.wait()
    if rank == 0:
        same((first, second), (values(1), values(2)))


def test_a_receive_that_times_out_is_cancelled_and_a_send_ends_the_job():
    def body(rank):
        tensor = late(values(rank))
        if rank == 0:
            dist.group.WORLD._backend.set_timeout(timedelta(milliseconds=50))
            with pytest.raises(allrail.TimeoutError):
                dist.recv(tensor, 1)
            dist.group.WORLD._backend.set_timeout(timedelta(seconds=PATIENCE))
        dist.barrier()
        dist.recv(tensor, 1) if rank == 0 else dist.send(tensor, 0)
        same(tensor, values(1))
        dist.barrier()
        if rank == 0:
            dist.group.WORLD._backend.set_timeout(timedelta(milliseconds=50))
        with pytest.raises(allrail.Error, match="rank 1 did not receive it"):
            dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0, tag=1)

    job(2, body)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (lambda: late(torch.ones(3)), "sent 3 elements to a receive of 4"),
        (lambda: late(torch.ones(4).int()), "i32"),
        (lambda: torch.ones(4), "can only receive a device tensor"),
    ],
)
def test_a_message_that_does_not_fit(sent, cause):
    def body(rank):
        if rank == 0:
            with pytest.raises(allrail.MismatchError, match=cause):
                dist.recv(late(torch.ones(4)), 1)
        else:
            with pytest.raises(allrail.Error):
                dist.send(sent(), 0)
                dist.barrier()

    job(2, body)


def test_a_rank_that_leaves_finishes_its_calls():
    def body(rank):
        tensor, message = late(values(rank)), late(values(rank))
        pieces_of(32).start()
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            dist.isend(message, 1)
            dist.irecv(late(values(0)), 1)
        else:
            work.wait()
            dist.recv(message, 0)
            same((tensor, message), (values(0) + values(1), values(0)))

    job(2, body)
