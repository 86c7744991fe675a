"""Every collective on device tensors, whole and in pieces."""

import ctypes
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import CASES, ENDINGS, EVERY, block, check_case, same, total
from devices import (
    DEVICE,
    IS_SIMULATED,
    late,
    module,
    needs_operators,
    new_stream,
    pieces_of,
    simulated_only,
)
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from workers import RANKS, Store, job, launch, on_every_rank, premultiplied_sum

import allrail
from allrail.torch._backend import backend_of
from allrail.torch._staging.chain import Chain
from allrail.torch._staging.pieces import PIECE_BYTES
from allrail.torch._staging.pipeline import Pipeline
from allrail.torch._staging.pool import Pool

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("layout", ["contiguous", "gaps", "transposed"])
@pytest.mark.parametrize("case", CASES)
@on_every_rank
def test_collective(case, layout):
    for ending in ENDINGS:
        check_case(case, layout, ending, device=DEVICE)
    # With 24 and 48 bytes, some blocks end exactly where a piece does.
    for size in 24, 48, 80:
        with pieces_of(size):
            check_case(case, layout, None, device=DEVICE)
            check_case(case, layout, ENDINGS[2], device=DEVICE)


@pytest.mark.parametrize("case", CASES)
@on_every_rank
def test_a_rank_may_pass_cpu_tensors(case):
    for size, odd_rank, layout in itertools.product([24, 4096], EVERY, ["contiguous", "gaps"]):
        with pieces_of(size):
            check_case(case, layout, None, device="cpu" if dist.get_rank() == odd_rank else DEVICE)


@pytest.mark.parametrize("case", CASES)
@on_every_rank
def test_calls_with_cpu_tensors_on_all_ranks_are_not_staged(case):
    with pieces_of(24), mock.patch.object(Pipeline, "run", side_effect=AssertionError):
        for ending in ENDINGS:
            check_case(case, "gaps", ending)
            check_case(case, "contiguous", ending)


@simulated_only
def test_a_rank_may_have_no_device(monkeypatch):
    def body(rank):
        monkeypatch.setattr(module, "device_count", lambda: 2 * rank)
        dist.init_process_group("allrail", store=store.client(), rank=rank, world_size=2)
        tensor = torch.ones(PIECE_BYTES // 2).to(DEVICE if rank else "cpu")
        dist.all_reduce(tensor)
        assert (tensor.cpu() == 2).all() and bool(module.pinned_bytes()) == bool(rank)

    store = Store()
    launch(2, body)


@on_every_rank
def test_reductions_and_types():
    rank = dist.get_rank()
    for op, expected in [
        (ReduceOp.AVG, total(RANKS) / RANKS),
        (ReduceOp.MAX, block(RANKS - 1, RANKS)),
        (premultiplied_sum(0.5), total(RANKS) / 2),
        (premultiplied_sum(torch.tensor([2.0]).to(DEVICE)), total(RANKS) * 2),
    ]:
        with pieces_of(32):
            values = late(block(rank, RANKS))
            part = late(torch.zeros(1, 3))
            dist.reduce_scatter_single(part, values, op)
            same((part[0], values), (expected[rank], block(rank, RANKS)))
            dist.reduce(values, 1, op)
            same(values, expected if rank == 1 else block(rank, RANKS))
    for dtype in torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.complex64:
        tensor = late(torch.ones(9, dtype=dtype))
        with pieces_of(32):
            dist.all_reduce(tensor)
        same(tensor, torch.full((9,), RANKS).to(dtype))
    tensor = late(torch.full((9,), float(rank)).to(torch.float8_e4m3fn))
    dist.broadcast(tensor, 2)
    assert tensor.cpu().tolist() == [2] * 9


@on_every_rank
def test_odd_tensors():
    with torch.inference_mode():
        inferred = late(torch.ones(2, 3)).t()
    parameter = torch.nn.Parameter(late(torch.ones(2, 3)))
    conjugated = late(torch.full((5,), 1 + 2j)).conj()
    for tensor in late(torch.tensor(2)), late(torch.empty(0, 3)), inferred, parameter, conjugated:
        expected = tensor.detach().cpu().resolve_conj() * RANKS
        with pieces_of(16):
            dist.group.WORLD.allreduce([tensor]).get_future().wait()
        same(tensor.detach().cpu().resolve_conj(), expected)


def test_a_chain_has_every_range_of_any_strides():
    whole = torch.arange(120).reshape(2, 3, 4, 5)
    tensors = [whole.permute(2, 0, 3, 1)[::2, :, 1:4], whole[:0], whole[0, 0, 0, 0], whole[1, 1]]
    expected = torch.cat([tensor.flatten() for tensor in tensors]).tolist()
    chain = Chain(tensors, whole.dtype)
    for start, stop in itertools.combinations(range(len(expected) + 1), 2):
        views = chain.views([range(start, stop)])
        assert [each for view in views for each in view.flatten().tolist()] == expected[start:stop]


@on_every_rank
def test_outputs_that_overlap_inputs_unevenly():
    rank = dist.get_rank()
    with pieces_of(24):
        whole = late(torch.arange(20.0) + 100 * rank)
        dist.all_gather_single(whole[2:20], whole[:6])
        same(whole[2:], torch.cat([torch.arange(6.0) + 100 * source for source in EVERY]))
        tied = late(torch.ones(40))
        dist.all_reduce_coalesced([tied, tied])
        same(tied, torch.full((40,), float(RANKS)))


@on_every_rank
def test_several_tensors_from_each_rank():
    rank = dist.get_rank()
    world = dist.group.WORLD
    with pieces_of(16):
        tensors = [late(block(rank)), late(block(rank, salt=1))]
        world.allreduce(tensors).wait()
        same(tensors, [total() + total(salt=1)] * 2)
        tensors = [late(block(rank)), late(block(rank, salt=1))]
        world.broadcast(tensors, dist.BroadcastOptions()).wait()
        same(tensors, [block(0)] * 2)
        outputs = [[late(torch.zeros(2, 3)) for _ in range(2 * RANKS)] for _ in range(2)]
        world.allgather(outputs, [late(block(rank, salt=salt)) for salt in (0, 1)]).wait()
        same(outputs, [[block(source, salt=salt) for source in EVERY for salt in (0, 1)]] * 2)


@on_every_rank
def test_sparse_all_reduce():
    rank = dist.get_rank()
    tensor = torch.eye(RANKS)[: rank + 1].sum(0).to_sparse()
    with new_stream():
        tensor = tensor.to("cpu" if rank == 1 else DEVICE)
        # PyTorch's dispatcher passes CUDA's sparse tensors on, but not a third party's.
        group = dist.group.WORLD._backend if IS_SIMULATED else dist.group.WORLD
        group.allreduce([tensor], dist.AllreduceOptions()).wait()
    same(tensor.cpu().to_dense(), torch.tensor([3.0, 2, 1]))


@needs_operators
@on_every_rank
def test_functional_collectives_and_objects():
    result = functional.all_reduce(late(block(dist.get_rank())), "sum", dist.group.WORLD)
    with pieces_of(8):
        dist.all_reduce(result)
    same(result.wait(), total() * RANKS)
    objects = [dist.get_rank()]
    dist.broadcast_object_list(objects, 1, device=DEVICE)
    assert objects == [1]


@pytest.mark.parametrize("is_strided", [False, True])
def test_extra_memory_does_not_grow_with_the_tensor(is_strided):
    def body(rank):
        module.set_device(DEVICE)
        rows = 12 * PIECE_BYTES // 4096 + 2
        pattern = (torch.arange(rows * 1024) % 1009).float().view(rows, 1024)
        tensor = pattern.t().contiguous().to(DEVICE).t() if is_strided else pattern.to(DEVICE)
        half = torch.empty(rows // 2, 1024, device=DEVICE)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        pageable = module.pageable_bytes_copied() if IS_SIMULATED else None
        dist.all_reduce(tensor)
        dist.reduce_scatter_single(half, tensor)
        dist.all_gather_single(tensor, half)
        dist.broadcast(tensor, 1)
        dist.send(half, 1) if rank == 0 else dist.recv(half, 0)
        assert module.max_memory_allocated() - before <= 2 * PIECE_BYTES * is_strided
        if IS_SIMULATED:
            assert module.pinned_bytes() == 4 * PIECE_BYTES
            assert module.pageable_bytes_copied() == pageable
        assert torch.equal(tensor.cpu(), 4 * pattern)
        assert torch.equal(half.cpu(), 4 * pattern[: rows // 2])

    job(2, body)


def test_slots_are_registered_if_they_can_be():
    def body(rank):
        failure = allrail.LimitError("ulimit -l is too low") if rank else None
        native = mock.Mock(**{"register.side_effect": failure})
        pool = Pool()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module.set_device(DEVICE)
            slots = [pool.take(mock.Mock(_group=native), is_pinned=True) for _ in range(2)]
        assert all(slot.memory.is_pinned() for slot in slots)
        assert ["ulimit" in str(warning.message) for warning in caught] == [True] * rank
        addresses = [ctypes.addressof(call.args[0]) for call in native.register.call_args_list]
        assert addresses == [slot.memory.data_ptr() for slot in slots[: 2 - rank]]

    launch(2, body)


@pytest.mark.parametrize(
    "backend",
    ["allrail", pytest.param(f"{DEVICE.type}:allrail,cpu:gloo", marks=pytest.mark.since("2.14"))],
)
def test_groups_with_a_bound_device(backend):
    def body(rank):
        place = {"rank": rank, "world_size": RANKS, "device_id": DEVICE}
        dist.init_process_group(backend, store=store.client(), **place)
        assert bool(backend_of(dist.group.WORLD, "cpu")) == (backend == "allrail")
        pair = dist.new_group([0, 2])
        for group, size in (None, RANKS), (pair, 1 if rank == 1 else 2):
            tensor = late(torch.ones(3))
            if size > 1:
                dist.all_reduce(tensor, group=group)
            same(tensor, torch.full((3,), float(size)))
        dist.barrier()

    store = Store()
    launch(RANKS, body)
