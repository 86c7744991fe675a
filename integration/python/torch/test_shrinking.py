"""Survivors of a failure go on in their own processes: `shrink_group` and reconfiguration."""

import contextlib
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from members import die, wait_until
from ports import free_port
from workers import FORK, PATIENCE, Store, job, launch

import allrail
from allrail.torch import lost_ranks

KILLED = -signal.SIGKILL


def rings():
    """The inodes of the shared memory that this process has mapped."""
    with open("/proc/self/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:allrail" in line}


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as facts:
        return facts.read().rpartition(")")[2].split()[0] == "T"


def check_sums(size, group=None):
    assert dist.get_world_size(group) == size
    for count in (1, 3_000_000):
        values = torch.full((count,), 1.0 + dist.get_rank(group))
        dist.all_reduce(values, group=group)
        assert values.eq(size * (size + 1) / 2).all()


def sum_until_a_rank_is_lost():
    with pytest.raises(allrail.RankLostError):
        while True:
            dist.all_reduce(torch.ones(1_000_000))


@pytest.mark.since("2.10")
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_survivors_shrink_twice_and_train_on(monkeypatch, transport):
    monkeypatch.setenv("ALLRAIL_TRANSPORT", transport)

    def body(rank):
        dist.new_group([0, 2])
        for size, victim in [(4, 0), (3, 2)]:
            check_sums(size)
            if rank == victim:
                dist.all_reduce(torch.ones(1_000_000), async_op=True)
                die()
            sum_until_a_rank_is_lost()
            assert lost_ranks() == [victim and 1]
            dist.shrink_group(lost_ranks())
        assert (dist.get_rank(), lost_ranks()) == (rank // 2, [])
        assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1]
        check_sums(2, dist.new_group([0, 1]))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(rank)])).backward()
        assert model.module.weight.grad.item() == 2
        dist.group.WORLD.monitored_barrier()

    job(4, body, [KILLED, 0, KILLED, 0])


@pytest.mark.since("2.10")
def test_survivors_keep_their_links_and_need_no_store():
    port = free_port()
    ready = FORK.Barrier(3)

    def body(rank):
        dist.init_process_group("allrail", f"tcp://127.0.0.1:{port}", world_size=3, rank=rank)
        check_sums(3)
        dist.all_to_all_single(torch.empty(3), torch.ones(3))
        before = rings()
        ready.wait()
        if rank == 0:
            die()
        sum_until_a_rank_is_lost()
        dist.shrink_group([0], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        check_sums(2)
        assert set() < rings() < before
        # A rank that leaves takes its rings with it.
        dist.barrier()
        dist.destroy_process_group()

    launch(3, body, [KILLED, 0, 0])


@pytest.mark.since("2.10")
def test_a_second_dead_rank_is_named_and_a_second_attempt_succeeds():
    def body(rank):
        check_sums(4)
        if rank == 3:
            die()
        sum_until_a_rank_is_lost()
        if rank == 1:
            die()
        if rank == 0:
            with pytest.raises(allrail.RankLostError, match=r"rank 1 .* must be excluded too"):
                dist.shrink_group([3])
            assert lost_ranks() == [1, 3]
        dist.shrink_group([1, 3])
        check_sums(2)

    job(4, body, [0, KILLED, 0, KILLED])


@pytest.mark.since("2.10")
@pytest.mark.parametrize("delay", [0.001, 0.003, 0.005, 0.008])
def test_a_death_at_any_point_of_a_shrink_costs_no_other_rank(delay):
    def body(rank):
        check_sums(6)
        if rank == 2:
            die()
        sum_until_a_rank_is_lost()
        if rank == 4:
            threading.Timer(delay, die).start()
        while True:
            with contextlib.suppress(allrail.RankLostError):
                dist.shrink_group(lost_ranks())
                if dist.get_world_size() == 4:
                    break
                sum_until_a_rank_is_lost()
        check_sums(4)

    job(6, body, [0, 0, KILLED, 0, KILLED, 0])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_survivor_that_does_not_shrink_leaves_without_waiting_for_another(monkeypatch, transport):
    monkeypatch.setenv("ALLRAIL_TRANSPORT", transport)
    has_sent = FORK.Event()
    summed = FORK.Barrier(3)
    stopped = FORK.RawValue("i", 0)

    def body(rank):
        check_sums(3)
        summed.wait()
        if rank == 1:
            stopped.value = os.getpid()
            os.kill(os.getpid(), signal.SIGSTOP)
        elif rank == 0:
            wait_until(lambda: stopped.value and is_stopped(stopped.value))
            # Rank 1 cannot acknowledge this.
            dist.isend(torch.ones(1), 1)
            has_sent.set()
            wait_until(lost_ranks)
            dist.group.WORLD.shutdown()
            os.kill(stopped.value, signal.SIGCONT)
        else:
            has_sent.wait()
            die()

    job(3, body, [0, 0, KILLED], seconds=10 * PATIENCE)


@pytest.mark.since("2.10")
def test_survivors_go_on_without_a_rank_that_hangs():
    done = FORK.Barrier(3)

    def body(rank):
        check_sums(3)
        if rank < 2:
            dist.group.WORLD._backend.set_timeout(timedelta(seconds=1))
            with pytest.raises(allrail.TimeoutError):
                dist.barrier()
            dist.group.WORLD._backend.set_timeout(timedelta(seconds=PATIENCE))
            dist.shrink_group(lost_ranks())
            check_sums(2)
        done.wait()

    job(3, body)


@pytest.mark.since("2.10")
def test_a_healthy_job_sheds_a_rank_whose_end_then_harms_nobody():
    shed = FORK.Barrier(3)

    def body(rank):
        part = dist.new_group([0, 1, 2])
        if rank != 1:
            part = dist.shrink_group([1], part)
            assert dist.get_process_group_ranks(part) == [0, 2]
            check_sums(2, part)
        check_sums(3)
        if rank != 1:
            dist.shrink_group([1])
        shed.wait()
        if rank == 1:
            die()
        for _ in range(20):
            check_sums(2)

    job(3, body, [0, KILLED, 0])


@pytest.mark.since("2.14")
def test_a_group_is_reconfigured_without_a_dead_rank_and_then_with_a_new_one():
    server = Store()

    def body(name):
        store = server.client()
        dist.init_process_group(
            "allrail", store=store, rank=0, world_size=1, enable_reconfigure=True
        )
        assert dist._supports_reconfigure()
        with pytest.raises(allrail.ClosedError, match="has yet to be reconfigured"):
            dist.all_reduce(torch.ones(1))
        store.set(f"handle {name}", dist._get_reconfigure_handle())

        def reconfigure(uuid, names):
            handles = [store.get(f"handle {other}").decode() for other in names]
            dist._reconfigure(uuid, handles).wait()
            assert dist.get_rank() == names.index(name)
            check_sums(len(names))
            gathered = [None] * len(names)
            dist.all_gather_object(gathered, name)
            assert gathered == names
            return dist.group.WORLD._backend.job

        if name < 3:
            first = reconfigure(1, [0, 1, 2])
            store.add("configured", 1)
            if name == 0:
                wait_until(lambda: store.add("configured", 0) == 3)
                die()
            sum_until_a_rank_is_lost()
            assert reconfigure(2, [2, 1]) is first
        reconfigure(3, [3, 1, 2])
        with pytest.raises(allrail.InvalidError, match="needs a new uuid"):
            reconfigure(3, [3, 1, 2])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(name)])).backward()
        assert model.module.weight.grad.item() == pytest.approx(2)
        if name != 1:
            dist.shrink_group([1])
            check_sums(2)
        dist.destroy_process_group()

    launch(4, body, [KILLED, 0, 0, 0])
