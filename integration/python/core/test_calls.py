"""Every call gives the right values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allrail

COUNTS = [2, 0, 3]
NUMBERS = "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"


def test_every_type_is_summed_as_itself(each):
    @each
    def _(world):
        for dtype in NUMBERS.split():
            values = (np.array([-100, 1, 100]) + world.rank).astype(dtype)
            world.all_reduce(values)
            assert_array_equal(values, np.array([-297, 6, 303]).astype(dtype))
        flags = np.array([False, world.rank == 1])
        world.all_reduce(flags)
        assert flags.tolist() == [False, True]


def test_every_reduction(each):
    results = {
        "sum": 18,
        "mean": 6,
        "product": 210,
        "min": 5,
        "max": 7,
        "and": 4,
        "or": 7,
        "xor": 4,
    }

    @each
    def _(world):
        values = np.array([5 + world.rank])
        out = np.array([0])
        for op, result in results.items():
            world.all_reduce(values, op, out=out)
            assert (values[0], out[0]) == (5 + world.rank, result)


def test_a_large_all_reduce_with_forced_algorithms(each):
    @each
    def _(world):
        for group in world.with_algorithm("ring"), world.with_algorithm("ring", within="tree"):
            values = np.arange(1 << 20) * world.rank
            group.all_reduce(values)
            assert_array_equal(values, np.arange(1 << 20) * 3)


def test_reduce_and_broadcast(each):
    @each
    def _(world):
        values = np.array([world.rank + 1])
        out = np.array([0])
        world.reduce(values, 1, "max", out=out)
        assert out[0] == [0, 3, 0][world.rank]
        world.reduce(values, 2)
        assert values[0] == [1, 2, 6][world.rank]
        world.broadcast(values, 2)
        assert values[0] == 6


@pytest.mark.parametrize("counts", [None, COUNTS])
def test_calls_with_blocks(each, counts):
    sizes = counts or [2, 2, 2]
    whole = np.arange(1.0, sum(sizes) + 1)
    blocks = np.split(whole, np.cumsum(sizes)[:-1])

    @each
    def _(world):
        own = blocks[world.rank]
        root = world.rank == 1
        world.all_gather(own, out := np.zeros_like(whole), counts=counts)
        assert_array_equal(out, whole)
        world.gather(own, out := np.zeros_like(whole) if root else None, 1, counts=counts)
        assert_array_equal(out, whole if root else None)
        world.scatter(whole if root else None, out := np.zeros_like(own), 1, counts=counts)
        assert_array_equal(out, own)
        world.reduce_scatter(whole, out := np.zeros_like(own), counts=counts)
        assert_array_equal(out, 3 * own)


def test_all_to_all(each):
    @each
    def _(world):
        rank = world.rank
        world.all_to_all(np.arange(3) + 10 * rank, out := np.zeros(3, int))
        assert out.tolist() == [rank, 10 + rank, 20 + rank]
        out = np.zeros(3 * COUNTS[rank], int)
        world.all_to_all(np.full(5, rank), out, sends=COUNTS, receives=[COUNTS[rank]] * 3)
        assert_array_equal(out, np.repeat([0, 1, 2], COUNTS[rank]))


def test_broadcast_array_brings_type_and_shape(each):
    @each
    def _(world):
        for source in np.arange(24, dtype="i2").reshape(2, 3, 4), np.array(1j), np.zeros((0, 2)):
            array = world.broadcast_array(source if world.rank == 2 else None)
            assert (array.shape, array.dtype) == (source.shape, source.dtype.name)
            np.from_dlpack(array, copy=True).fill(7)
            values = np.from_dlpack(array)
            del array
            assert_array_equal(values, source, strict=True)
            assert values.flags.writeable


def test_messages(worlds):
    out = np.zeros(2)
    worlds[2].send(np.array([1.0, 2.0]), 0, tag=2**64 - 1, acknowledged=True)
    assert worlds[1].rails == ["shm", "tcp:lo"]
    worlds[1].with_rail("tcp").send(np.array([3.0, 4.0]), 0)
    assert (worlds[0].with_rail("tcp").receive(out, 1), out.tolist()) == (1, [3, 4])
    assert (worlds[0].receive(out, tag=2**64 - 1), out.tolist()) == (2, [1, 2])


def test_groups(each):
    @each
    def _(world):
        group = world.split(None if world.rank == 1 else 7, key=-world.rank)
        if world.rank == 1:
            assert group is None
            return
        assert (group.world_ranks, group.size, group.rank) == ([2, 0], 2, 1 - world.rank // 2)
        group.subgroup([1, 0]).all_gather(np.array([world.rank]), out := np.zeros(2, int))
        assert out.tolist() == [0, 2]


@pytest.mark.parametrize("call", [("barrier",), ("named_barrier", "loaded")])
def test_a_barrier_waits_for_the_last_rank(worlds, call):
    early = [getattr(world.queue, call[0])(*call[1:]) for world in worlds[:2]]
    assert not early[0].wait_for(0.3) and not early[1].done()
    getattr(worlds[2], call[0])(*call[1:])
    assert [pending.wait_for(float("inf")) for pending in early] == [True, True]


def test_several_threads_wait_for_one_call_without_the_gil(worlds):
    pending = worlds[0].queue.receive(bytearray(1))
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(pending.wait) for _ in range(4)]
        assert not pending.wait_for(0.1)
        worlds[2].send(b"x", 0)
    assert [wait.result() for wait in waits] + [pending.wait()] == [2] * 5


def test_peer_ids(worlds):
    assert worlds[0].rank_of(30) == worlds[2].rank == 2


def test_admission_comes_before_connecting(settings):
    admitted = allrail.admit(rank=0, world_size=1, **settings)
    with admitted.connect() as world:
        assert (admitted.rank, admitted.size) == (world.rank, world.size) == (0, 1)
    with pytest.raises(allrail.InvalidError, match="already"):
        admitted.connect()
