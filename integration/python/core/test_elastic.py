"""Elastic jobs and agreements."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import allrail

MEMBER = """
with allrail.join() as job:
    total = numpy.zeros(2, dtype="int64")
    for step in job.steps(state={"total": total}):
        with step:
            ones = numpy.ones(2, dtype="int64")
            step.all_reduce(ones)
            if step.size == 2:
                print(total[0], flush=True)
                {then}
        if step.committed:
            total += ones
print("left")
"""


@pytest.fixture
def settings(settings, tmp_path):
    """With a coordinator that has a file."""
    allrail = Path(sys.executable).with_name("allrail")
    command = [allrail, "coordinator", "--listen", "127.0.0.1:0", "--state", tmp_path / "state"]
    variables = {"ALLRAIL_TOKEN": settings["token"]}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as coordinator:
        yield settings | {"coordinator": coordinator.stdout.readline().split()[-1], "max_size": 2}
        coordinator.kill()


@pytest.mark.parametrize(
    ("then", "failures", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGTERM)", 0, 0),
        ("job.retire()", 0, 0),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, -signal.SIGKILL),
        ("1 / 0", 1, 1),
        ("threading.Timer(0.2, os.kill, (os.getpid(), 2)).start(); step.barrier()", 1, -2),
    ],
)
def test_a_member_joins_with_the_state_and_the_job_outlives_it(
    settings, start, then, failures, status
):
    total = numpy.array([100, 100])
    sizes = []
    outcomes = []
    other = None
    with allrail.join(name="first", world_size=1, **settings) as job:
        for step in job.steps(state={"total": total}):
            if step.number == 3 and other is None:
                other = start(MEMBER.replace("{then}", then))
            if step.size == 1 and 2 in sizes:
                job.stop_after(0)
            with step:
                ones = numpy.ones(2, dtype="int64")
                step.all_reduce(ones)
            if step.size == 2 and 2 not in sizes:
                assert (other.line(), step.names[0]) == (str(total[0]), job.name)
            sizes.append(step.size)
            outcomes.append(step.committed)
            total += ones if step.committed else 0
    assert (outcomes.count(False), other.status()) == (failures, status)
    assert step.number + 1 == outcomes.count(True)


def test_a_step_can_be_refused_and_misuse_is_an_error(settings):
    with allrail.join(world_size=1, **settings) as job:
        seen = []
        for step in job.steps(2):
            seen.append((step.number, step.epoch, step.commit(approve=len(seen) > 0)))
            if step.epoch == 1:
                old = step
        assert seen == [(0, 1, False), (0, 2, True), (1, 2, True)]
        with pytest.raises(allrail.RegroupedError):
            old.barrier()
    job = allrail.join(job="next", world_size=1, **settings)
    with job, pytest.raises(allrail.InvalidError, match="has not been voted on"):
        list(job.steps())


def test_agreements(each):
    def body(world):
        assert world.agree("a").exchange(bytes(world.rank)) == [b"", b"\0", b"\0\0"]
        assert world.agree("b").minimum([5 + world.rank, 9 - world.rank]) == [5, 7]
        assert world.agree("c").vote()
        vote = world.agree("c").vote("no disk" if world.rank == 1 else None)
        assert not vote and vote.objections == {1: "no disk"}
        with pytest.raises(allrail.MismatchError, match='rank 2 gave "big"'):
            world.agree("d").require_equal("big" if world.rank == 2 else b"small")
        if world.rank == 0:
            with pytest.raises(allrail.TimeoutError, match="ranks 1 and 2 did not arrive"):
                world.agree("e", timeout=0.1).vote()

    each(body)


def test_ranks_agree_before_they_connect(settings, start):
    other = start("ranks = allrail.admit()\nranks.agree('x').exchange(b'b')\nranks.connect()")
    admitted = allrail.admit(rank=0, world_size=2, **settings)
    assert admitted.agree("x").exchange(b"a") == [b"a", b"b"]
    admitted.connect().close()
    assert other.status() == 0


def test_arrays_of_every_kind_resume_from_a_checkpoint(settings, tmp_path):
    def state(value):
        kinds = ["bool", "int8", "float16", "complex64", "complex128", "S3", "int32, float32"]
        arrays = {kind: numpy.full((2, 3), value).astype(kind) for kind in kinds}
        return arrays | {"empty": numpy.zeros((0, 2)), "scalar": numpy.array(value)}

    settings |= {"checkpoints": tmp_path / "two words", "world_size": 1}
    with allrail.join(**settings) as job:
        for step in job.steps(state=state(1)):
            if step.number == 2:
                job.retire()
            step.commit()
    resumed = state(0)
    with allrail.join(**settings) as job:
        assert next(job.steps(state=resumed)).number == 3
    numpy.testing.assert_equal(resumed, state(1))
