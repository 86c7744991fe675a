"""Programs that ask for Gloo, and get allrail through `ALLRAIL_REPLACE_GLOO`."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from test_groups import sum_of_ranks
from workers import Store, finish, job, join, launch, start

import allrail
from allrail.torch._mixed import backend_of

NOTICE = "allrail: replacing Gloo"
UNCHANGED = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
for group in (None, dist.new_group(backend="gloo")):
    values = torch.ones(1)
    dist.all_reduce(values, group=group)
    print(dist.get_backend(group), values.item(), torch.get_num_threads())
dist.destroy_process_group()
"""


@pytest.fixture
def replacing(monkeypatch):
    monkeypatch.setenv("ALLRAIL_REPLACE_GLOO", " Yes\r")


def test_allrail_run_starts_an_unchanged_program_and_says_so_once(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command = Path(sys.executable).with_name("allrail"), "run", "-n2", "--replace-gloo"
    output = finish(start(*command, sys.executable, "-c", UNCHANGED))
    assert output.count(NOTICE) == output.count("2 ranks ready") == 1
    assert output.count("gloo 2.0 1") == 4


def test_a_program_that_does_not_ask_for_allrail_does_not_load_it(tmp_path):
    program = f"""
import sys, torch.distributed as dist
dist.init_process_group("cpu:gloo", {(tmp_path / "store").as_uri()!r}, rank=0, world_size=1)
print("allrail" in sys.modules, dist.group.WORLD.name())
"""
    assert "False gloo" in finish(start(sys.executable, "-c", program))


@pytest.mark.parametrize("backend", ["gloo", "GLOO", None, "cpu:gloo", "cpu:gloo,cuda:gloo"])
def test_each_way_to_ask_for_gloo_gets_allrail_under_gloos_name(backend, replacing):
    def body(_):
        for group in (dist.group.WORLD, dist.new_group()):
            assert backend_of(group) and group.name() == "gloo"
            assert "allrail" not in dist.get_backend(group) + dist.get_backend_config(group)
            with torch.profiler.profile() as profile:
                assert sum_of_ranks(group) == 1
            assert "gloo:all_reduce" in [event.name for event in profile.events()]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([2.0 * dist.get_rank()])).backward()
        assert model.module.weight.grad.item() == 1

    job(2, body, backend=backend)


def test_gloo_stays_for_cuda_tensors_if_any_rank_has_a_gpu(replacing):
    store = Store()

    def body(rank):
        torch.cuda.device_count = lambda: rank
        join(rank, 2, store.client(), "gloo")
        gloo = dist.group.WORLD._get_backend(torch.device("cuda"))
        values = torch.ones(1)
        gloo.allreduce([values]).wait()
        assert isinstance(gloo, dist.ProcessGroupGloo) and values == 2
        assert backend_of(dist.group.WORLD) and sum_of_ranks() == 1
        dist.barrier()

    launch(2, body)


def other_backend(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def join_beside_another_backend(rank, store):
    # Gloo under another name stands in for NCCL, which a build for CPUs lacks.
    dist.Backend.register_backend("other", other_backend, devices=["cuda"])
    dist.Backend.backend_type_map["other"] = dist.ProcessGroup.BackendType.UCC
    join(rank, 2, store.client(), "cpu:gloo,cuda:other")
    assert sum_of_ranks() == 1
    assert len(dist.group.WORLD._device_types) == 2


@pytest.mark.since("2.14")
def test_another_devices_backend_stays(replacing):
    store = Store()

    def body(rank):
        join_beside_another_backend(rank, store)
        assert backend_of(dist.group.WORLD)

    launch(2, body)


@pytest.mark.before("2.14")
def test_gloo_stays_beside_another_backend_with_a_warning(replacing):
    store = Store()

    def body(rank):
        with pytest.warns(UserWarning, match="leaves Gloo in the group cpu:gloo,cuda:other"):
            join_beside_another_backend(rank, store)
        assert not backend_of(dist.group.WORLD)

    launch(2, body)


def test_the_variable_may_say_no_and_must_make_sense(monkeypatch):
    def body(_):
        monkeypatch.setenv("ALLRAIL_REPLACE_GLOO", "maybe")
        with pytest.raises(allrail.InvalidError, match="ALLRAIL_REPLACE_GLOO"):
            join(0, 1, dist.HashStore(), "gloo")
        monkeypatch.setenv("ALLRAIL_REPLACE_GLOO", "0")
        join(0, 1, dist.HashStore(), "gloo")
        assert not backend_of(dist.group.WORLD)

    launch(1, body)
