"""What PyTorch's profiler and flight recorder show of calls."""

import json
import threading
import time

import pytest
import torch
import torch.distributed as dist
from test_collectives import CASES, ENDINGS, check_case
from torch.nn.parallel import DistributedDataParallel
from workers import FORK, PATIENCE, job, on_every_rank

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LATE_SECONDS = 0.2


def events_of(profile):
    return [event for event in profile.events() if event.name.startswith("allrail:")]


def blocking(_):
    dist.all_reduce(torch.ones(3))


def queued(_):
    dist.all_reduce(torch.ones(3), async_op=True).wait()


def in_backward_pass(model):
    model(torch.ones(2)).sum().backward()


@pytest.mark.parametrize("call", [blocking, queued, in_backward_pass])
def test_an_event_lasts_until_a_late_peer_has_come(call):
    has_called = FORK.Event()

    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 1))
        if rank == 1:
            assert has_called.wait(PATIENCE)
            time.sleep(LATE_SECONDS)
            return call(model)

        def announce(room=dist.group.WORLD._backend.job.staging.room):
            while not room.unfinished_collective():
                time.sleep(0.001)
            has_called.set()

        threading.Thread(target=announce).start()
        with torch.profiler.profile(record_shapes=True) as profile:
            call(model)
            with torch.profiler.record_function("afterwards"):
                pass
        (event,) = events_of(profile)
        (afterwards,) = (event for event in profile.events() if event.name == "afterwards")
        assert (event.name, event.input_shapes) == ("allrail:all_reduce", [[3]])
        assert event.time_range.elapsed_us() >= LATE_SECONDS * 1e6
        assert event.time_range.end <= afterwards.time_range.start

    job(2, body)


def test_an_event_ends_with_the_profiler_if_its_call_has_not():
    def body(rank):
        for _ in range(20):
            if rank == 1:
                dist.recv(torch.ones(1), 0)
                dist.barrier()
                continue
            with torch.profiler.profile() as first:
                work = dist.barrier(async_op=True)
            assert work.recorded.done()
            with torch.profiler.profile() as second:
                dist.send(torch.ones(1), 1)
                work.wait()
            names = [event.name for event in events_of(first) + events_of(second)]
            assert names == ["allrail:barrier", "allrail:send"]

    job(2, body)


@on_every_rank
def test_every_kind_of_call_has_one_event():
    rank = dist.get_rank()
    with torch.profiler.profile() as profile:
        for case in CASES:
            check_case(case, "gaps", ENDINGS[2])
        dist.barrier()
        for tag, source in enumerate([(rank - 1) % 3, None]):
            dist.send(torch.ones(1), (rank + 1) % 3, tag=tag)
            dist.recv(torch.ones(1), source, tag=tag)
        with pytest.raises(RuntimeError, match="the root is 7"):
            dist.broadcast(torch.ones(1), group_src=7)
    names = [event.name.removeprefix("allrail:") for event in events_of(profile)]
    assert names[len(CASES) :] == ["barrier", "send", "recv", "send", "recvAnySource", "broadcast"]
    for case, name in zip(CASES, names, strict=False):
        assert case.__name__.startswith(name)


@pytest.mark.since("2.14")
def test_the_flight_recorder_has_every_call_if_it_is_given_a_size(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "10")

    def body(_):
        dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(2), 0, dist.new_group(), async_op=True).wait()
        dump = torch._C._distributed_c10d._dump_fr_trace_json
        trace = dump(backend="allrail") if torch.__version__ >= "2.15" else dump()
        entries = json.loads(trace)["entries"]
        assert [entry["input_sizes"] for entry in entries] == [[[3]], [[2]]]
        assert "broadcast" in entries[1]["profiling_name"]

    job(2, body)
