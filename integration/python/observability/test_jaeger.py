"""Traces in a real Jaeger."""

import subprocess
import sys

import pytest
import servers
from ports import free_port
from servers import ALLRAIL, eventually, get, job

LATE = """
import allrail, array, time
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

with allrail.connect() as world:
    values = array.array("f", [1]) * 1_000_000
    world.barrier()
    time.sleep(0.8 if world.rank == 3 else 0)
    with TracerProvider().get_tracer("program").start_as_current_span("step") as span:
        world.all_reduce(values)
    with open(f"{folder}/{world.rank}", "w") as file:
        file.write(trace.format_span_id(span.get_span_context().span_id))
"""


@pytest.fixture(scope="module")
def jaeger():
    with servers.jaeger() as started:
        yield started


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def traces(address, operation, ranks):
    found = get(f"{address}/api/traces", service="allrail", operation=operation) or []
    own = [span for trace in found for span in trace["spans"] if span["operationName"] == operation]
    return len(own) >= ranks and (found, own)


def test_one_trace_has_all_ranks_and_names_the_late_one(jaeger, tmp_path):
    address, variables = jaeger
    with job(4, f"folder = {str(tmp_path)!r}{LATE}", **variables) as launcher:
        assert launcher.wait(120) == 0
    [trace], calls = eventually(lambda: traces(address, "allrail.all-reduce", 4))
    calls.sort(key=lambda span: tags(span)["allrail.rank"])
    assert [tags(span)["allrail.rank"] for span in calls] == [0, 1, 2, 3]
    assert [tags(span)["allrail.waited_for"] for span in calls[:3]] == [3, 3, 3]
    assert max(calls, key=lambda span: span["startTime"]) is calls[3]
    ids = {span["spanID"] for span in trace["spans"]}
    references = [reference for span in trace["spans"] for reference in span["references"]]
    parents = [each["spanID"] for each in references if each["traceID"] == trace["traceID"]]
    assert len(parents) >= 3 and set(parents) <= ids
    for rank, span in enumerate(calls):
        expected = {"allrail.dtype": "f32", "allrail.bytes": 4_000_000, "allrail.rails": "shm"}
        assert tags(span).items() >= expected.items()
        # Jaeger's rows show the names of spans, but not their attributes.
        [label] = [each for each in trace["spans"] if each["operationName"] == f"on rank {rank}"]
        assert [each["spanID"] for each in label["references"]] == [span["spanID"]]
        assert "host.name" in tags(trace["processes"][span["processID"]])
        assert [each["spanID"] for each in span["references"]] == [
            (tmp_path / str(rank)).read_text()
        ]


def test_a_regroup_is_one_trace_with_its_cause(jaeger):
    address, variables = jaeger
    script = (
        "import allrail\n"
        "with allrail.join() as job:\n"
        "    for step in job.steps(1):\n"
        "        step.commit(step.epoch > 1 or step.rank > 0)\n"
    )
    command = [ALLRAIL, "run", "-n3", "--min-size=3", sys.executable, "-c", script]
    with servers.running(*command, **variables) as launcher:
        assert launcher.wait(120) == 0
    _, spans = eventually(lambda: traces(address, "allrail.regroup", 6))
    second = [span for span in spans if tags(span)["allrail.epoch"] == 2]
    assert len(second) == 3 and len({span["traceID"] for span in second}) == 1
    assert all(tags(span)["allrail.cause"].endswith("has given step 0 up") for span in second)


def test_a_hang_under_torchrun_shows_in_jaeger_and_status_has_the_stack(jaeger, tmp_path):
    address, variables = jaeger
    script = tmp_path / "hang.py"
    script.write_text(
        "import time, torch, torch.distributed as dist\n"
        "def load_batch(): time.sleep(600 * dist.get_rank())\n"
        "dist.init_process_group('allrail')\n"
        "load_batch()\n"
        "dist.broadcast(torch.ones(1), 1)\n"
    )
    torchrun = [ALLRAIL.with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    records = {"ALLRAIL_RECORDS": str(tmp_path / "records")}

    def status(*flags):
        return subprocess.check_output([ALLRAIL, "status", *flags], text=True, timeout=60)

    with servers.running(*torchrun, f"--master-port={free_port()}", script, **variables, **records):
        _, [stuck, *_] = eventually(lambda: traces(address, "allrail.broadcast (stuck)", 1))
        assert (tags(stuck)["allrail.rank"], tags(stuck)["allrail.waited_for"]) == (0, 1)
        text = status("--stack")
        assert "rank 0 has waited" in text and "the stack of rank 1" in text, text
        assert "in load_batch" in text
    assert "in call 0 (broadcast); rank 1 on" in status(records["ALLRAIL_RECORDS"])
