"""Calls on several tensors from each rank, which must give what Gloo gives."""

import pytest
import torch
import torch.distributed as dist
from workers import RANKS, on_every_rank


def tensors():
    whole = torch.arange(12).reshape(2, 6) + 5 * dist.get_rank()
    return [whole[:, 0:4:2], whole[:, 1:4:2], whole[:, 4:].clone()]


def all_reduce(group):
    results = []
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        results.append(own := [each.contiguous() for each in tensors()])
        group.allreduce(own, getattr(dist.ReduceOp, name)).wait()
    return results


def sparse_all_reduce(group):
    own = [each.float().to_sparse() for each in tensors()]
    return [each.to_dense() for each in group.allreduce(own).get_future().wait()]


def broadcast(group):
    options = dist.BroadcastOptions()
    options.rootRank = 1
    options.rootTensor = 2
    group.broadcast(own := [each.contiguous() for each in tensors()], options).wait()
    return own


def all_gather(group):
    inputs = [each.contiguous() for each in tensors()]
    outputs = [[torch.zeros_like(inputs[0]) for _ in range(3 * RANKS)] for _ in inputs]
    group.allgather(outputs, inputs).wait()
    return outputs


@pytest.mark.parametrize("call", [all_reduce, sparse_all_reduce, broadcast, all_gather])
@on_every_rank
def test_as_on_gloo(call):
    gloo = dist.new_group(backend="gloo")
    torch.testing.assert_close(call(dist.group.WORLD), call(gloo), rtol=0, atol=0)


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
@on_every_rank
def test_lazy_views_count_with_the_values_that_they_show(view):
    own = [view(torch.tensor([1 + 2j])), torch.tensor([5j])]
    total = RANKS * (own[0].item() + 5j)
    dist.group.WORLD.allreduce(own).wait()
    assert [each.item() for each in own] == [total] * 2


@on_every_rank
def test_an_average_of_strided_tensors_follows_an_earlier_call():
    whole = torch.tensor([[1.0, 3.0]] * 2) * dist.get_rank()
    dist.all_reduce(whole, async_op=True)
    dist.group.WORLD.allreduce([whole[:, 0], whole[:, 1]], dist.ReduceOp.AVG).wait()
    assert whole.tolist() == [[6, 6]] * 2
