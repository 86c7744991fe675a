"""Every collective, in each layout of its tensors and each way of waiting for it."""

import functools
from unittest import mock

import cases
import pytest
import torch
import torch.distributed as dist
from cases import CASES, ENDINGS, EVERY, block, check_case, poll, same, total
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.fx.experimental.proxy_tensor import make_fx
from workers import RANKS, on_every_rank, premultiplied_sum

from allrail.torch import allocate

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("layout", ["contiguous", "gaps", "transposed"])
@pytest.mark.parametrize("case", CASES)
@on_every_rank
def test_collective(case, layout):
    for ending in ENDINGS:
        check_case(case, layout, ending)


@pytest.mark.parametrize("case", CASES)
@on_every_rank
def test_ranks_need_not_agree_on_the_layout_or_on_blocking(case):
    for odd_rank in EVERY:
        is_odd = dist.get_rank() == odd_rank
        check_case(case, "gaps" if is_odd else "contiguous", None)
        check_case(case, "contiguous", ENDINGS[1] if is_odd else None)


@pytest.mark.since("2.8")
@on_every_rank
def test_calls_on_plain_tensors_skip_the_dispatcher():
    backend = dist.group.WORLD._backend
    uneven = (
        cases.all_gather_uneven,
        cases.reduce_scatter_uneven,
        cases.all_to_all_single,
        cases.all_to_all_single_uneven,
    )
    general = *uneven, cases.all_reduce_coalesced, cases.all_gather_coalesced
    on_lists = cases.all_gather, cases.gather, cases.scatter, cases.reduce_scatter, cases.all_to_all
    dist.barrier()
    with mock.patch.object(backend, "_call_in_order", side_effect=AssertionError):
        for case in CASES:
            if case not in general:
                check_case(case, "contiguous", None)
            if case not in (*general, *on_lists):
                check_case(case, "contiguous", poll)


@on_every_rank
def test_a_blocking_call_waits_for_an_earlier_result_to_be_copied_back():
    whole = torch.ones(4, 2)
    dist.all_reduce(whole[:, 0], async_op=True)
    dist.all_reduce(whole)
    same(whole, torch.tensor([[RANKS * RANKS, RANKS]] * 4, dtype=torch.float32))


@on_every_rank
def test_a_strided_result_arrives_though_nobody_waits():
    tensor = torch.ones(4, 2)[:, 0]
    dist.all_reduce(tensor, async_op=True)
    while (tensor != RANKS).any():
        pass
    same(tensor._base[:, 1], torch.ones(4))


FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@on_every_rank
def test_reductions(dtype):
    inputs = [((torch.arange(9) + rank) % 5).to(dtype) for rank in EVERY]
    for name, fold in FOLDS.items():
        if dtype in INTEGERS or not name.startswith("B"):
            tensor = inputs[dist.get_rank()].clone()
            dist.all_reduce(tensor, getattr(ReduceOp, name))
            same(tensor, functools.reduce(fold, inputs))


@on_every_rank
def test_average_and_premultiplied_sum():
    rank = dist.get_rank()
    for op, expected in [
        (ReduceOp.AVG, total(RANKS) / RANKS),
        (premultiplied_sum(0.5), total(RANKS) / 2),
        (premultiplied_sum(torch.tensor([2.0])), total(RANKS) * 2),
    ]:
        values = block(rank, RANKS)
        part = torch.zeros(1, 3)
        dist.reduce_scatter_single(part, values, op)
        same((part[0], values), (expected[rank], block(rank, RANKS)))
        dist.reduce(values, 1, op)
        same(values, expected if rank == 1 else block(rank, RANKS))
        one = block(rank, RANKS)
        other = block(rank, RANKS)
        dist.all_reduce(one, op)
        dist.all_reduce_coalesced([other], op)
        same((one, other), (expected, expected))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.complex64], ids=str)
@on_every_rank
def test_other_types_are_moved(dtype):
    inputs = [torch.tensor([rank, 4.0]).to(dtype) for rank in EVERY]
    outputs = [torch.zeros(2).to(dtype) for _ in EVERY]
    dist.gather(inputs[dist.get_rank()], outputs if dist.get_rank() == 0 else None)
    for output in outputs:
        dist.broadcast(output, 0)
    assert [output.tolist() for output in outputs] == [values.tolist() for values in inputs]


@on_every_rank
def test_odd_tensors():
    scalar = torch.tensor(2)
    empty = torch.empty(0, 3)
    parameter = torch.nn.Parameter(torch.ones(2, 3).t())
    with torch.inference_mode():
        inferred = torch.ones(2, 3).t()
    for tensor in (scalar, empty, parameter, inferred):
        dist.all_reduce(tensor, async_op=True).get_future().wait()
    same(scalar, torch.tensor(2 * RANKS))
    same([parameter.detach(), inferred], [torch.full((3, 2), float(RANKS))] * 2)

    conjugates = torch.zeros(RANKS, dtype=torch.complex64)
    options = dist.GatherOptions()
    dist.group.WORLD.gather_single(conjugates, torch.tensor([1 + 2j]).conj(), options).wait()
    assert conjugates.tolist() == [1 - 2j if dist.get_rank() == 0 else 0] * RANKS

    gathered = torch.zeros(RANKS * 4)
    dist.all_gather_single(gathered, torch.tensor(float(dist.get_rank())).expand(4))
    same(gathered, torch.arange(float(RANKS)).repeat_interleave(4))


@on_every_rank
def test_a_large_tensor():
    pattern = torch.arange(3_000_001) % 1009
    tensor = pattern * (dist.get_rank() + 1)
    dist.all_reduce(tensor)
    assert torch.equal(tensor, pattern * 6)


@on_every_rank
def test_functional_collectives():
    rank = dist.get_rank()
    world = dist.group.WORLD
    inputs = [block(rank, RANKS), block(rank, 2 * RANKS)]
    totals = [total(RANKS), total(2 * RANKS)]
    gathered = [torch.cat([block(source, len(each)) for source in EVERY]) for each in inputs]
    for results, expected in [
        (functional.all_reduce_coalesced(inputs, "sum", world), totals),
        (functional.all_gather_into_tensor_coalesced(inputs, world), gathered),
        (
            functional.reduce_scatter_tensor_coalesced(inputs, "sum", [0, 0], world),
            [each.chunk(RANKS)[rank] for each in totals],
        ),
    ]:
        same([result.wait() for result in results], expected)


@on_every_rank
def test_compiled_code_makes_collectives():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice_the_sum(tensor, group):
        tensor = tensor * 2
        dist.all_reduce(tensor, group=group)
        return tensor

    for group in (None, dist.new_group()):
        same(twice_the_sum(block(dist.get_rank()), group), 2 * total())


@on_every_rank
def test_compiled_code_makes_collectives_that_break_its_graph():
    @torch.compile(backend="aot_eager")
    def twice_the_sum_twice(tensor):
        tensor = tensor * 2
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        dist.broadcast(tensor, 1)
        return tensor * 2

    for _ in range(3):
        same(twice_the_sum_twice(block(dist.get_rank())), 4 * total())


@on_every_rank
def test_a_tensor_subclass_that_keeps_its_values_elsewhere():
    tensor = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [RANKS * RANKS] * 2


@pytest.mark.before("2.14")
@on_every_rank
def test_no_trace_leaves_a_collective_out():
    with pytest.raises(RuntimeError, match=r"tracing a collective .* needs PyTorch 2\.14"):
        make_fx(lambda tensor: dist.all_reduce(tensor))(torch.ones(2))
    with torch._subclasses.FakeTensorMode():
        dist.all_reduce(torch.ones(2))


@pytest.mark.since("2.14")
@on_every_rank
def test_tracers_and_autograd_see_collectives():
    def from_rank_1(tensor):
        tensor = tensor + dist.get_rank()
        dist.broadcast(tensor, 1)
        return tensor

    for pre_dispatch in (False, True):
        traced = make_fx(from_rank_1, pre_dispatch=pre_dispatch)(torch.ones(2))
        same(traced(torch.ones(2)), torch.full((2,), 2.0))
    # As with Gloo. A trace without the call would give wrong results.
    if hasattr(torch.jit, "trace"):
        with pytest.raises(RuntimeError):
            torch.jit.trace(from_rank_1, torch.ones(2), check_trace=False)
    with pytest.warns(UserWarning, match="autograd kernel was not registered"):
        from_rank_1(torch.ones(2, requires_grad=True)).sum().backward()


@on_every_rank
def test_objects():
    rank = dist.get_rank()
    values = [{"rank": rank, "text": "x" * 100 * rank} for rank in EVERY]
    outputs = [None] * RANKS
    dist.all_gather_object(outputs, values[rank])
    assert outputs == values

    outputs = [None] * RANKS if rank == 1 else None
    dist.gather_object(values[rank], outputs, 1)
    assert outputs == (values if rank == 1 else None)

    outputs = list(values) if rank == 2 else [None] * RANKS
    dist.broadcast_object_list(outputs, 2)
    assert outputs == values

    outputs = [None]
    dist.scatter_object_list(outputs, values if rank == 0 else None, 0)
    assert outputs == [values[rank]]


def sparse(rank, entry):
    """Rank 0 has no entries, and the others have some twice."""
    indices = torch.tensor([[0, 3, 3, rank], [1, 2, 2, 0]])[:, : 2 * rank]
    values = torch.full((2 * rank, *entry), rank + 0.5)
    return torch.sparse_coo_tensor(indices, values, (4, 5, *entry), check_invariants=True)


@pytest.mark.parametrize("entry", [(), (2,)])
@on_every_rank
def test_sparse_all_reduce(entry):
    expected = sum(sparse(rank, entry).to_dense() for rank in EVERY)
    tensor = sparse(dist.get_rank(), entry)
    dist.all_reduce(tensor)
    assert tensor.is_coalesced()
    same(tensor.to_dense(), expected)

    work = dist.all_reduce(sparse(dist.get_rank(), entry), async_op=True)
    same(work.get_future().wait()[0].to_dense(), expected)

    nothing = sparse(0, entry)
    dist.all_reduce(nothing)
    assert nothing._nnz() == 0


@on_every_rank
def test_allocated_tensors():
    tensor = allocate((4, 20_000), torch.bfloat16)
    assert not tensor.any() and allocate((0, 3)).shape == (0, 3)
    dist.all_reduce(tensor.add_(1))
    assert (tensor == RANKS).all()


@pytest.mark.parametrize("views", ["ttt", "tpt", "ptp", "ncp", "pln"])
@on_every_rank
def test_queued_calls_on_one_tensor_keep_their_order_through_copies(views):
    whole = torch.full((64, 32), 1 + 2j)
    view = {"p": whole, "t": whole.t(), "n": torch._neg_view(whole), "c": whole.conj()}
    for kind in views:
        if kind == "l":
            dist.all_reduce_coalesced(list(whole.chunk(2)), async_op=True)
        else:
            # `dist.all_reduce` refuses a conjugated view.
            dist.group.WORLD.allreduce([view[kind]])
    dist.barrier()
    same(whole, torch.full((64, 32), (1 + 2j) * RANKS**3))


@on_every_rank
def test_a_factor_may_be_a_negated_view():
    tensor = torch.ones(3)
    dist.all_reduce(tensor, premultiplied_sum(torch.tensor([2j]).conj().imag))
    same(tensor, torch.full((3,), -2.0 * RANKS))


@on_every_rank
def test_subnormals_survive_a_rank_that_flushes_them():
    values = torch.full((100_000,), 1e-40)
    expected = torch.full((100_000,), 1e-40) * RANKS
    torch.set_flush_denormal(dist.get_rank() == 1)
    dist.all_reduce(values)
    torch.set_flush_denormal(False)
    same(values, expected)
