"""Mistakes and failures in calls on device tensors."""

import signal
import sys
import threading
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import same
from devices import DEVICE, late, pieces_of, simulated_only, stalled
from members import die, wait_until
from workers import RANKS, job, on_every_rank

import allrail
from allrail.torch import lost_ranks
from allrail.torch._staging import pipeline


def ones(*shape):
    return late(torch.ones(shape))


def freed():
    tensor = ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


MISTAKES = {
    "the output has 3 elements, but needs 6": lambda: dist.all_gather([ones(1)] * RANKS, ones(2)),
    "5 elements are not 3 blocks of 2": lambda: dist.all_gather_single(ones(5), ones(2)),
    "float32 and of torch.float64": lambda: dist.all_gather_single(ones(3), ones(1).double()),
    "elements share memory": lambda: dist.all_reduce(ones(1).expand(4)),
    "no storage": lambda: dist.all_reduce(freed()),
    "xor": lambda: dist.all_reduce(ones(100), dist.ReduceOp.BXOR),
    "the root is 7": lambda: dist.broadcast(ones(100), group_src=7),
}


@pytest.mark.parametrize("cause", MISTAKES)
@on_every_rank
def test_refused(cause):
    with pieces_of(64), pytest.raises(allrail.InvalidError, match=cause):
        MISTAKES[cause]()
    tensor = ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == RANKS


def all_to_all(count):
    dist.all_to_all_single(ones(2 * count), ones(2 * count))


@pytest.mark.parametrize(
    ("call", "cause"),
    [(lambda count: dist.all_reduce(ones(count)), r"shape \[(32|48)\]"), (all_to_all, "elements")],
)
def test_sizes_that_differ_by_whole_pieces_are_a_mismatch(call, cause):
    def body(rank):
        with pieces_of(64), pytest.raises(allrail.MismatchError, match=cause):
            call(32 + 16 * rank)

    job(2, body)


def test_a_long_call_against_a_short_one_is_explained():
    def body(rank):
        cause = "blocks of up to 100 elements, but another rank made a shorter" if rank else "i64"
        with pieces_of(64), pytest.raises(allrail.MismatchError, match=cause):
            dist.all_reduce(ones(100 if rank else 4))

    job(2, body)


def test_a_storage_that_is_freed_before_its_copy_ends_the_job():
    def body(_):
        source, other, out = ones(4), ones(4), ones(8)
        with stalled():
            work = dist.all_gather_single(out, source.copy_(other), async_op=True)
            source.untyped_storage().resize_(0)
        with pytest.raises(allrail.AbortedError, match="storage was resized"):
            work.wait()

    job(2, body)


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_a_rank_that_leaves_gives_up_calls_that_nobody_joins(device, monkeypatch):
    monkeypatch.setenv("ALLRAIL_CLOSE_TIMEOUT", "50ms")

    def body(rank):
        if rank == 0:
            pieces_of(64).start()
            for _ in range(3):
                dist.all_reduce(torch.ones(100).to(device), async_op=True)
        else:
            with pytest.raises(allrail.Error, match="rank 0"):
                dist.recv(torch.ones(1), 0)

    # Far longer than a test may take.
    job(2, body, seconds=3600)


def test_a_rank_that_dies_in_a_call_is_named_and_the_others_go_on():
    def body(rank):
        tensor = ones(640)
        if rank == 2:
            waits = [None] * 10
            mock.patch.object(pipeline, "_await", lambda _: waits.pop() if waits else die()).start()
        with pieces_of(64):
            first, second = (dist.all_reduce(tensor, async_op=True) for _ in range(2))
            with pytest.raises(RuntimeError, match="rank 2 is lost"):
                first.get_future().wait()
            with pytest.raises(allrail.RankLostError):
                second.wait()
            assert lost_ranks() == [2]
            if hasattr(dist, "shrink_group"):
                dist.shrink_group([2], shrink_flags=1)
                tensor = ones(640)
                dist.all_reduce(tensor)
                same(tensor, torch.full((640,), 2.0))

    job(3, body, codes=[0, 0, -signal.SIGKILL])


def test_an_error_of_the_device_ends_the_job_with_its_cause():
    def body(rank):
        if rank == 1:
            faults = [None, None, RuntimeError("an illegal memory access"), *[None] * 9]
            mock.patch.object(pipeline, "_await", side_effect=faults).start()
        with pieces_of(64):
            # If the next call were made, the other rank would take it for the rest of this one.
            for work in [dist.all_reduce(ones(160), async_op=True) for _ in range(2)]:
                with pytest.raises(allrail.AbortedError, match="an illegal memory access"):
                    work.wait()

    job(2, body)


@simulated_only
def test_the_wait_for_a_device_that_hangs_has_a_limit():
    def body(rank):
        tensor = ones(4)
        mock.patch("allrail.torch._staging.devices._LIMIT_SECONDS", 0.01 if rank else 1000).start()
        with stalled(), pytest.raises(allrail.Error, match=f"{DEVICE} has not finished"):
            dist.all_reduce(tensor.copy_(tensor.clone()))

    job(2, body)


@pytest.mark.parametrize("async_op", [False, True])
def test_ctrl_c_ends_the_job(async_op):
    def body(rank):
        tensor = ones(4)
        if rank == 0:
            with pytest.raises(allrail.AbortedError, match="KeyboardInterrupt"):
                dist.recv(tensor, 1)
            return
        main = threading.main_thread().ident

        def is_waiting():
            frames = traceback.walk_stack(sys._current_frames()[main])
            return any(frame.f_code.co_name in ("wait_for", "_move") for frame, _ in frames)

        def interrupt():
            wait_until(is_waiting)
            signal.pthread_kill(main, signal.SIGINT)

        thread = threading.Thread(target=interrupt)
        with pytest.raises(KeyboardInterrupt):
            work = dist.all_reduce(tensor, async_op=True) if async_op else None
            thread.start()
            work.wait() if async_op else dist.all_reduce(tensor)

    job(2, body)
