"""Subgroups, and living with PyTorch's other backends and tools."""

import functools
import gc
import itertools
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from cases import CASES, by_future, check_case, poll
from torch.distributed.tensor.debug import CommDebugMode
from torch.multiprocessing.reductions import StorageWeakRef
from workers import PATIENCE, RANKS, Store, job, join, launch, on_every_rank, reordered_group

import allrail
from allrail.torch import Options
from allrail.torch._mixed import backend_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def sum_of_ranks(group=None):
    tensor = torch.tensor([dist.get_rank()])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@on_every_rank
def test_subgroups_overlap_and_open_nothing():
    sum_of_ranks(), dist.all_to_all_single(torch.zeros(RANKS), torch.zeros(RANKS))
    descriptors = len(os.listdir("/proc/self/fd"))
    lists = [[0, 1], [1, 2], [0, 2], [0, 2], [1], [0, 1, 2]] * 5
    groups = [(ranks, dist.new_group(ranks)) for ranks in lists]
    assert len(os.listdir("/proc/self/fd")) < descriptors + len(lists) // 2
    for ranks, group in groups:
        if dist.get_rank() in ranks:
            assert dist.get_backend(group) == group.name() == "allrail"
            assert sum_of_ranks(group) == sum(ranks)
            dist.destroy_process_group(group)
            with pytest.raises(allrail.ClosedError, match="destroyed"):
                group.barrier()
    assert sum_of_ranks() == 3


@on_every_rank
def test_a_group_keeps_its_order_and_needs_only_its_members():
    if dist.get_rank() != 1:
        group = reordered_group([2, 0], use_local_synchronization=True)
        ranks = torch.zeros(2, dtype=torch.int64)
        dist.all_gather_single(ranks, torch.tensor([dist.get_rank()]), group)
        assert ranks.tolist() == dist.get_process_group_ranks(group)
    else:
        # PyTorch numbers the groups that come later by how many this rank has made.
        assert sum_of_ranks(dist.new_group([1], use_local_synchronization=True)) == 1


@on_every_rank
def test_threads_use_a_group_each():
    sums = []

    def work(group):
        sums.extend([sum_of_ranks(group) for _ in range(50)])

    threads = [threading.Thread(target=work, args=(dist.new_group(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == [3] * 150


@on_every_rank
def test_callbacks_run_in_order_and_may_wait_for_calls_of_their_own():
    inner = dist.new_group()
    order = []

    def again(future):
        (tensor,) = (
            dist.all_reduce(future.value()[0], group=inner, async_op=True).get_future().wait()
        )
        order.append(tensor.item())

    # Rank 0 holds the calls up until the others have attached their callbacks.
    if dist.get_rank() == 0:
        inner.monitored_barrier(timedelta(seconds=PATIENCE))
        for number in range(20):
            future = dist.all_reduce(torch.tensor([number]), async_op=True).get_future()
            future.then(again).wait()
    else:
        works = [dist.all_reduce(torch.tensor([number]), async_op=True) for number in range(20)]
        futures = [work.get_future().then(again) for work in works]
        inner.monitored_barrier(timedelta(seconds=PATIENCE))
        torch.futures.wait_all(futures)
    assert order == [number * RANKS * RANKS for number in range(20)]


@on_every_rank
def test_a_finished_call_lets_go_of_its_tensor():
    broadcast = functools.partial(dist.broadcast, src=0)
    gc.disable()
    for strided, call in itertools.product((False, True), (dist.all_reduce, broadcast)):
        tensor = torch.ones(2, 3).t() if strided else torch.ones(3)
        storage = StorageWeakRef(tensor.untyped_storage())
        call(tensor)
        del tensor
        # PyTorch 2.7 queues every call, so a watcher may hold the tensor until it has woken.
        deadline = time.monotonic() + PATIENCE / 2 * (torch.__version__ < "2.8")
        while not storage.expired() and time.monotonic() < deadline:
            time.sleep(0.001)
        assert storage.expired()
    gc.enable()


@pytest.mark.since("2.14")
@on_every_rank
def test_the_profiler_hooks_and_dispatch_modes_see_calls():
    with torch.profiler.profile() as profile:
        sum_of_ranks()
    assert "c10d::allreduce_" in [event.name for event in profile.events()]

    with CommDebugMode() as mode:
        assert sum_of_ranks() == 3
    assert mode.get_total_counts() == 1

    group = dist.new_group()
    seen = []
    group.register_pre_hook(1, lambda call: seen.append("before"))
    group.register_post_hook(1, lambda call: seen.append("after"))
    sum_of_ranks(group)
    assert seen == ["before", "after"]


@on_every_rank
def test_a_groups_own_methods_take_their_short_forms():
    world = dist.group.WORLD
    tensor = torch.tensor([dist.get_rank()])
    before = world._get_sequence_number_for_group()
    world.allreduce(tensor, dist.ReduceOp.MAX).wait()
    world.allreduce([tensor]).wait()
    world.broadcast(tensor, 0).wait()
    world.reduce(tensor, 1, dist.ReduceOp.MIN).wait()
    gathered = [torch.tensor([0]) for _ in range(RANKS)]
    world.allgather(input_tensor=tensor, output_tensors=gathered).wait()
    world.reduce_scatter(tensor, gathered, op=dist.ReduceOp.SUM).wait()
    assert tensor.item() == 2 * RANKS * RANKS
    assert world._get_sequence_number_for_group() == before + 6


@pytest.mark.since("2.14")
def test_pytorchs_check_for_nan_sees_calls(monkeypatch):
    monkeypatch.setenv("TORCH_DIST_NAN_CHECK", "1")

    def body(_):
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([torch.nan]))

    job(1, body)


def test_allrail_groups_in_a_gloo_world():
    def body(rank):
        for ranks in ([1, 2], [0, 1, 2]):
            group = dist.new_group(ranks, backend="allrail")
            if rank in ranks:
                assert group.name() == "allrail"
                assert sum_of_ranks(group) == sum(ranks)
                dist.destroy_process_group(group)
        assert sum_of_ranks() == 3

    job(RANKS, body, backend="gloo")


def test_a_gloo_group_in_an_allrail_world():
    def body(rank):
        assert sum_of_ranks(dist.new_group(backend="gloo")) == sum_of_ranks() == 1

    job(2, body)


# Gloo stands in for NCCL, which a build for CPUs lacks.
@pytest.mark.since("2.14")
@pytest.mark.parametrize("backend", ["cpu:allrail,cuda:gloo", "cuda:gloo,cpu:allrail"])
def test_beside_another_devices_backend(backend):
    def body(rank):
        for group in (dist.group.WORLD, dist.new_group()):
            names = [group._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")]
            assert names == ["allrail", "gloo"]
            for case in CASES:
                check_case(case, "gaps", None, group)
                check_case(case, "contiguous", by_future, group)
                check_case(case, "contiguous", poll, group)
            dist.monitored_barrier(group)

        for tag, source in enumerate([(rank - 1) % RANKS, None]):
            dist.send(torch.ones(1), (rank + 1) % RANKS, tag=tag)
            assert dist.recv(torch.zeros(1), source, tag=tag) == (rank - 1) % RANKS

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(rank)])).backward()
        assert model.module.weight.grad.item() == pytest.approx(1)

    job(RANKS, body, backend=backend)


def split(parent, lists, options=None):
    """Before 2.15, `dist.split_group` wants a GPU. The group's own method does not."""
    if torch.__version__ >= "2.15":
        group = dist.split_group(parent, lists, pg_options=options)
        return None if group == dist.GroupMember.NON_GROUP_MEMBER else group
    own = next((ranks for ranks in lists if parent.rank() in ranks), lists[0])
    return parent.split_group(own, opts=options)


@pytest.mark.parametrize(
    "backend", ["allrail", pytest.param("cpu:allrail,cuda:gloo", marks=pytest.mark.since("2.14"))]
)
def test_a_group_is_split_and_split_again(backend):
    def body(rank):
        half = split(dist.group.WORLD, [[3, 1], [0, 2]])
        assert half.rank() == [0, 1, 1, 0][rank]
        assert sum_of_ranks(half) == [2, 4][rank % 2]
        assert backend_of(half).job is backend_of(dist.group.WORLD).job
        assert sum_of_ranks(split(half, [[0], [1]])) == rank
        half.shutdown()
        assert sum_of_ranks() == 6

    job(4, body, backend=backend)


@pytest.mark.parametrize("settings", [{}, {"transport": "tcp"}], ids=str)
def test_a_split_may_leave_ranks_out_and_have_options(settings):
    def body(rank):
        group = split(dist.group.WORLD, [[1, 2]], Options(**settings))
        assert (group is None) == (rank == 0)
        if group is not None:
            assert sum_of_ranks(group) == 3
            assert ("shm" in backend_of(group).job.world.rails) == (not settings)

    job(RANKS, body)


def test_options_give_a_group_its_own_settings():
    store = Store()

    def body(rank):
        place = {"store": store.client(), "rank": rank, "world_size": 2}
        dist.init_process_group("allrail", **place, pg_options=Options(transport="tcp"))
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group(pg_options=Options())]
        groups.append(dist.new_group(pg_options=Options(transport="shm", deterministic=True)))
        assert [sum_of_ranks(group) for group in groups] == [1] * 4
        rails = [backend_of(group).job.world.rails for group in groups]
        assert [own == ["shm"] for own in rails] == [False, False, False, True]
        assert "shm" not in rails[0]

    launch(2, body)


@pytest.mark.since("2.14")
@pytest.mark.parametrize("backend", ["allrail", "cpu:allrail,cuda:gloo"])
def test_pytorchs_detailed_debugging(backend):
    store = Store()

    def body(rank):
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
        dist.set_debug_level_from_env()
        join(rank, 2, store.client(), backend)
        assert sum_of_ranks() == sum_of_ranks(dist.new_group()) == 1
        dist.barrier()
        with pytest.raises(RuntimeError, match="mismatch between collectives"):
            dist.all_reduce(torch.ones(rank + 1))
        world = dist.group.WORLD._get_backend(torch.device("cpu")).wrapped_pg.job.world
        dist.destroy_process_group()
        with pytest.raises(allrail.ClosedError):
            world.barrier()

    launch(2, body)
