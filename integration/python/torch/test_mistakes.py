"""Bad arguments are refused with their cause, and leave the group usable."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import ones
from torch.distributed import ReduceOp
from workers import FORK, RANKS, Store, job, join, launch, on_every_rank, premultiplied_sum

import allrail
from allrail.torch import Options, _versions

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

MISTAKES = {
    "one tensor from each rank, but got 2": lambda: dist.group.WORLD.reduce([ones(1), ones(1)]),
    "all of one type and shape": lambda: dist.group.WORLD.allreduce([ones(1), ones(2)]),
    "2 inputs need as many lists of 6": lambda: dist.group.WORLD.allgather([], [ones(1)] * 2),
    "2 entries for 3 ranks": lambda: dist.all_gather([ones(1), ones(1)], ones(1)),
    "5 elements are not 3 blocks of 2": lambda: dist.all_gather_single(ones(5), ones(2)),
    "torch.float32 and of torch.float64": lambda: dist.reduce_scatter_single(
        ones(1).double(), ones(3)
    ),
    "sizes of the inputs": lambda: dist.all_gather_coalesced([[ones(2)]] * RANKS, [ones(1)]),
    "elements, not 1 each": lambda: dist.gather(
        ones(1), [ones(0), ones(1), ones(2)], dist.get_rank()
    ),
    "4 rows cannot be shared": lambda: dist.all_to_all_single(ones(4, 3), ones(4, 3)),
    "3 rows cannot be split": lambda: dist.all_to_all_single(ones(3), ones(3), None, [2, 2, -1]),
    "elements share memory": lambda: dist.all_reduce(ones(1).expand(4)),
    "float8_e5m2, but not reduce": lambda: dist.all_reduce(ones(1).to(torch.float8_e5m2)),
    "xor": lambda: dist.all_reduce(ones(1), ReduceOp.BXOR),
    "needs floating-point": lambda: dist.all_reduce(ones(1).int(), premultiplied_sum(0.5)),
    "only be reduced with SUM": lambda: dist.all_reduce(ones(2).to_sparse(), ReduceOp.MAX),
    "layout is torch.sparse_coo": lambda: dist.group.WORLD.gather_single(
        ones(6), ones(2).to_sparse()
    ),
    "the root is 7": lambda: dist.broadcast(ones(1), group_src=7),
    "must be an allrail.torch.Options": lambda: dist.new_group(pg_options={"transport": "tcp"}),
    "cannot set timeout": lambda: Options(timeout=1),
    "ALLRAIL_TRANSPROT": lambda: dist.new_group(pg_options=Options(transprot="tcp")),
    "only a receive": lambda: dist.barrier(async_op=True)._source_rank(),
}


@pytest.mark.parametrize("cause", MISTAKES)
@on_every_rank
def test_refused(cause):
    with pytest.raises(allrail.InvalidError, match=cause):
        MISTAKES[cause]()


@on_every_rank
def test_sparse_tensors_of_different_shapes():
    with pytest.raises(allrail.MismatchError, match=r"shape \[[23]\]"):
        dist.all_reduce(ones(2 if dist.get_rank() else 3).to_sparse())


def test_ranks_that_disagree_are_told_how():
    def body(rank):
        with pytest.raises(allrail.MismatchError, match="passed 3 elements"):
            dist.all_reduce(ones(2 + rank))

    job(2, body)


def test_an_old_pytorch_is_told_the_versions():
    with pytest.raises(ImportError, match=r"PyTorch 2\.7 to 2\.16, but this is 2\.6\.0"):
        _versions.check_supported("2.6.0+cpu")


@pytest.mark.before("2.14")
def test_a_group_with_another_backend_is_refused_with_advice():
    def body(_):
        with pytest.raises(allrail.InvalidError, match="give it a group of its own"):
            join(0, 1, dist.HashStore(), "cpu:allrail,cuda:gloo")

    launch(1, body)


@on_every_rank
def test_a_view_into_storage_that_was_freed_is_refused():
    whole = torch.ones(64, 64)
    views = [whole[1:], whole[1:].t()]
    whole.untyped_storage().resize_(0)
    for view in views:
        for async_op in False, True:
            with pytest.raises(allrail.InvalidError, match="no storage"):
                dist.all_reduce(view, async_op=async_op)


def test_two_roots_hear_of_it_at_the_latest_when_they_destroy_the_group():
    store = Store()
    made = FORK.Barrier(2)

    def body(rank):
        join(rank, 2, store.client())
        errors = []
        for step in (
            partial(dist.broadcast, torch.ones(4), rank),
            made.wait,
            dist.destroy_process_group,
        ):
            try:
                step()
            except allrail.MismatchError as error:
                errors.append(str(error))
        assert len(errors) == 1 and "named root" in errors[0]

    launch(2, body)
