"""Calls are ordered with the program's work on the device, and each wait for that is needed."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import same
from devices import DEVICE, delay, late, new_stream, pieces_of, simulated_only, stalled
from torch.futures import Future
from workers import FORK, PATIENCE, RANKS, job, launch, on_every_rank, premultiplied_sum

from allrail.torch import _work
from allrail.torch._staging import pipeline
from allrail.torch._staging.devices import EarlierWork

ONES = torch.ones(64)


def sum_on_a_side_stream():
    with new_stream():
        tensor = late(ONES)
        work = dist.all_reduce(tensor, async_op=True)
    with new_stream():
        work.wait()
        return tensor.cpu()


def sum_in_a_callback():
    source = late(ONES)
    target = late(ONES)

    def keep(future):
        delay()
        return target.copy_(future.value()[0])

    future = dist.all_reduce(source, async_op=True).get_future().then(keep)
    with new_stream():
        return future.wait().cpu()


@pytest.mark.parametrize("program", [sum_on_a_side_stream, sum_in_a_callback])
@on_every_rank
def test_a_call_follows_its_stream_and_later_work_follows_the_call(program):
    for size in 64, 4096:
        with pieces_of(size):
            same(program(), ONES * RANKS)


def without_events(is_to_host):
    copy = pipeline.Copier.copy

    def planted(self, *arguments):
        events = copy(self, *arguments)
        return [] if self._is_to_host == is_to_host else events

    return mock.patch.object(pipeline.Copier, "copy", planted)


PLANTED = {
    "before the call": lambda: mock.patch.object(EarlierWork, "wait"),
    "after the copy out": lambda: without_events(is_to_host=True),
    "after the copy back": lambda: without_events(is_to_host=False),
    "after a callback": lambda: mock.patch.object(_work, "Future", lambda **_: Future()),
}


@simulated_only
@pytest.mark.parametrize("event", PLANTED)
def test_a_missing_event_gives_a_wrong_value(event):
    program = sum_in_a_callback if "callback" in event else sum_on_a_side_stream

    def body(_):
        # So late that no busy machine can hide the fault.
        torch.sim.set_lateness(1_000_000)
        same(program(), ONES * 2)
        with PLANTED[event]():
            assert not torch.equal(program(), ONES * 2)

    job(2, body)


@on_every_rank
def test_an_output_is_not_overwritten_while_earlier_work_reads_it():
    tensor = late(ONES * dist.get_rank())
    before = late(ONES).copy_(tensor)
    dist.broadcast(tensor, 1)
    same((before, tensor), (ONES * dist.get_rank(), ONES))


@on_every_rank
def test_no_queued_call_waits_for_the_device():
    rank = dist.get_rank()
    tensor, part, message = late(ONES), late(ONES), late(ONES * rank)
    received, parts = late(ONES), [late(ONES) for _ in range(RANKS)]
    on_cpu = ONES.clone()
    dist.all_reduce(part, dist.ReduceOp.MAX)
    with stalled():
        part.copy_(tensor)
        marker = torch.accelerator.current_stream(DEVICE).record_event()
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(2)]
        works += [dist.all_gather(parts, tensor, async_op=True)]
        works += [dist.all_reduce(on_cpu, async_op=True), dist.barrier(async_op=True)]
        works += [dist.isend(message, (rank + 1) % RANKS), dist.irecv(received)]
        future = works[0].get_future().then(lambda future: future.value()[0])
        works += [dist.reduce_scatter(part, parts, async_op=True)]
        assert not (marker.query() or future.done() or any(work.is_completed() for work in works))
    for work in works:
        work.wait()
    same((part, on_cpu, received), (ONES * RANKS**3, ONES * RANKS, ONES * ((rank - 1) % RANKS)))


@on_every_rank
def test_a_call_and_its_callback_overtake_later_work():
    tensor, other = late(ONES), late(ONES)
    work = dist.all_reduce(tensor, async_op=True)
    with stalled():
        other.copy_(other.clone())
        marker = torch.accelerator.current_stream(DEVICE).record_event()
        same(work.get_future().then(lambda future: future.value()[0].cpu()).wait(), ONES * RANKS)
        assert not marker.query()


@on_every_rank
def test_a_call_that_is_held_behind_a_callback_follows_its_own_stream():
    first = late(ONES)
    future = dist.all_reduce(first, async_op=True).get_future()
    future = future.then(lambda future: dist.all_reduce(future.value()[0]))
    with new_stream():
        second = late(ONES)
        dist.all_reduce(second, async_op=True).wait()
    future.wait()
    same((first, second), (ONES * RANKS**2, ONES * RANKS))


@on_every_rank
def test_the_allocator_does_not_reuse_what_a_call_needs():
    rank = dist.get_rank()
    source, noise, gathered = late(ONES * rank), late(-ONES), late(ONES.repeat(RANKS))
    with stalled():
        # The program drops an input, an output and both handles.
        dist.all_gather_single(gathered, source.clone(), async_op=True)
        dist.all_reduce(source.clone(), async_op=True)
        newcomers = [noise.clone() for _ in range(4)]
    dist.barrier()
    same(gathered, torch.arange(float(RANKS)).repeat_interleave(len(ONES)))
    same(newcomers, [-ONES] * 4)


VIEWS = {
    "plain": lambda tensor: tensor,
    "conjugated": torch.conj,
    "negated": lambda tensor: tensor.conj().imag,
}


@simulated_only
@pytest.mark.parametrize("kind", VIEWS)
def test_storage_that_is_freed_during_a_copy_is_not_reused(kind):
    def body(_):
        torch.sim.set_lateness(1_000_000)
        tensor = torch.empty(64, dtype=torch.complex64, device=DEVICE)
        view, address = VIEWS[kind](tensor), tensor.data_ptr()
        host = torch.zeros(64, dtype=view.dtype, pin_memory=True)
        pipeline.Copier(is_to_host=False).copy([view], host)
        tensor.untyped_storage().resize_(0)
        assert torch.empty_like(tensor).data_ptr() != address

    launch(1, body)


@on_every_rank
def test_queued_calls_keep_their_order_among_cpu_calls_and_groups():
    groups = dist.group.WORLD, dist.new_group()
    tensors = {
        group: [late(ONES), ONES.clone(), torch.ones(64, 2)[:, 0], late(ONES)] for group in groups
    }
    # Groups share no slots and no thread, so ranks need not make their calls in the same order.
    with pieces_of(64):
        for group in groups[:: 1 if dist.get_rank() else -1]:
            for tensor in tensors[group]:
                dist.all_reduce(tensor, group=group, async_op=True)
        for group in groups:
            works = [dist.all_reduce(t, group=group, async_op=True) for t in tensors[group]]
            for work in works:
                work.wait()
    same([*itertools.chain(*tensors.values())], [ONES * RANKS**2] * 8)


def test_copies_overlap_the_network():
    is_ahead = FORK.Event()
    copy = pipeline.Copier.copy

    def body(rank):
        directions = []

        def spy(self, *arguments):
            directions.append("out" if self._is_to_host else "back")
            # Rank 0's first piece stays on the network until it has begun to copy two more.
            if rank == 0 and len(directions) == 3:
                is_ahead.set()
            assert rank == 0 or is_ahead.wait(PATIENCE)
            return copy(self, *arguments)

        tensor = late(ONES)
        with pieces_of(32), mock.patch.object(pipeline.Copier, "copy", spy):
            dist.all_reduce(tensor)
        assert directions == ["out"] * 2 + ["out", "back"] * 6 + ["back"] * 2
        same(tensor, ONES * 2)

    job(2, body)


@pytest.mark.parametrize("device", ["cpu", DEVICE])
@pytest.mark.parametrize("piece", [64, 4096])
@on_every_rank
def test_a_queued_call_keeps_the_data_that_its_tensor_had(device, piece):
    earlier, tensor, replacement = late(ONES), ONES.to(device, copy=True), (-ONES).to(device)
    original = tensor.detach()
    with pieces_of(piece), stalled():
        dist.all_reduce(earlier.copy_(earlier.clone()), async_op=True)
        work = dist.all_reduce(tensor, async_op=True)
        tensor.data = replacement
    work.wait()
    same((original, tensor), (ONES * RANKS, -ONES))


@on_every_rank
def test_a_factor_on_the_device_does_not_wait_for_later_work():
    tensor, factor, other = late(ONES), late(torch.tensor([2.0])), late(ONES)
    torch.accelerator.synchronize(DEVICE)
    with stalled():
        other.copy_(other.clone())
        marker = torch.accelerator.current_stream(DEVICE).record_event()
        with new_stream():
            dist.all_reduce(tensor, premultiplied_sum(factor), async_op=True).wait()
        assert not marker.query()
    same(tensor, ONES * 2 * RANKS)
