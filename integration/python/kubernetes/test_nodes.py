"""Nodes that die, are cut off or are drained, while the workers check their sums."""

import contextlib
import os
import signal

import pytest
from cluster import HANG, manifest, nodes, run, until
from steps import STEP, check_steps, example, follow, spread, takes_steps

LEASE = 315
"""The seconds for which a new coordinator that hears no member waits."""


@pytest.fixture
def victim(namespace):
    node = nodes()[2]
    node.restore()
    yield node
    # A boot takes a minute, and the other files' tests can do without this node.
    if node.is_running():
        node.restore()


@contextlib.contextmanager
def new_pods_on(node):
    others = [other.name for other in nodes() if other.name != node.name]
    run("kubectl", "cordon", *others)
    try:
        yield
    finally:
        run("kubectl", "uncordon", *others)


def move_coordinator(job, node):
    (old,) = job.pods("coordinator")
    if job.node(old).name != node.name:
        with new_pods_on(node):
            job.namespace.kubectl("delete", "pod", old)
            until(lambda: (new := job.pods("coordinator")) and job.node(new[0]))


def start(namespace, manifest, coordinator):
    """Returns the job, with a worker on each node, and those workers in the nodes' order."""
    job = namespace.start(manifest, replicas=3)
    job.reaches(members=3)
    move_coordinator(job, coordinator)
    pods = sorted(job.pods(), key=lambda pod: job.node(pod).name)
    takes_steps(job, pods[0], 3)
    return job, pods


def check_recovery(job, pods, victim):
    """The victim's worker is replaced, and no step has two results."""
    job.reaches(lambda status: pods[2] in status.get("lastFailure", ""), members=3)
    takes_steps(job, pods[0], 3)
    check_steps([*map(job.log, pods[:2]), victim.log(pods[2])])


def test_a_coordinator_that_is_cut_off_with_a_member_commits_no_more(namespace, victim):
    job, pods = start(namespace, example("split"), coordinator=victim)
    (old,) = job.pods("coordinator")
    victim.cut_off()
    check_recovery(job, pods, victim)
    # The old one has tried to go on with its one member.
    assert "waiting for the ConfigMap" in victim.log(old)

    victim.reconnect()
    until(lambda: old not in job.pods("coordinator") and pods[2] not in job.pods())
    takes_steps(job, pods[0], 3)
    check_steps([job.log(pod) for pod in job.pods()])


def test_a_drain_costs_no_step_and_no_restart(namespace, victim, tmp_path):
    job, pods = start(namespace, example("drained", minReplicas=2), coordinator=victim)
    leaver_log = follow(job, pods[2], tmp_path / "leaver")
    run("kubectl", "drain", victim.name, f"--timeout={HANG}s")
    until(lambda: pods[2] not in job.pods())
    status = job.reaches(lambda status: status["epoch"] > 1, members=3)
    takes_steps(job, pods[0], 3)
    assert status["restarts"] == 0 and "lastFailure" not in status
    assert victim.name not in {job.node(pod).name for pod in job.pods() + job.pods("coordinator")}
    check_steps([*map(job.log, job.pods()), leaver_log()])


def test_steps_go_on_while_the_api_server_is_stopped(namespace):
    job, pods = start(namespace, example("alone"), coordinator=nodes()[0])
    server = int(run("pgrep", "--exact", "kube-apiserver"))
    os.kill(server, signal.SIGSTOP)
    try:
        before = len(STEP.findall(nodes()[0].log(pods[0])))
        until(lambda: len(STEP.findall(nodes()[0].log(pods[0]))) > before + 50)
    finally:
        os.kill(server, signal.SIGCONT)
    assert job.status()["epoch"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("forgotten", [False, True])
def test_a_job_that_is_cut_off_whole_stops_before_it_resumes(
    namespace, victim, tmp_path, forgotten
):
    checkpoints = {"claimName": namespace.claim(tmp_path / "kept"), "interval": "5s"}
    with new_pods_on(victim):
        job = namespace.start(example("whole"), checkpoints=checkpoints)
        job.reaches(members=2)
    old = job.pods()
    takes_steps(job, old[0], 2)

    victim.cut_off()
    if forgotten:
        run("kubectl", "cordon", victim.name)
        namespace.kubectl("delete", "pods", "--all", "--force")
    job.says("a new coordinator waits")
    (new, _) = until(lambda: len(new := sorted(set(job.pods()) - set(old))) == 2 and new)
    takes_steps(job, new, 2, limit=LEASE + HANG)
    # Each line on a node's disk starts with its time.
    stopped = [line for line in victim.log(old[0]).splitlines() if STEP.search(line)][-1]
    resumed = next(line for line in job.node(new).log(new).splitlines() if STEP.search(line))
    assert stopped < resumed and int(STEP.search(resumed)[1]) > 0


@pytest.mark.slow
def test_a_job_is_applied_again_while_its_old_pods_are_on_a_lost_node(namespace, victim):
    again = example("again")
    spread(again)["terminationGracePeriodSeconds"] = 2
    with new_pods_on(victim):
        namespace.start(again).reaches(members=2)
    victim.cut_off()
    run("kubectl", "cordon", victim.name)
    namespace.kubectl("delete", "collectivejob", "again")
    namespace.start(again).reaches(phase="Running", members=2, restarts=0)


def test_jobs_outlive_the_node_of_a_worker_and_of_a_coordinator(namespace, victim):
    spare, spare_pods = start(namespace, example("spare"), coordinator=nodes()[0])
    tight, tight_pods = start(namespace, example("tight", minReplicas=3), coordinator=victim)
    fixed = manifest("fixed", "exec allrail bench --sizes 4K --iterations 1000000000", replicas=3)
    pod = spread(fixed)
    pod["terminationGracePeriodSeconds"] = 2
    pod["containers"][0]["resources"] = {"limits": {"cpu": "100m"}}
    pod["containers"][0]["env"] = [{"name": "ALLRAIL_HEARTBEAT_TIMEOUT", "value": "20s"}]
    fixed = namespace.start(fixed)
    fixed.reaches(phase="Running", members=3)

    victim.power_off()
    takes_steps(spare, spare_pods[0], 2)
    check_recovery(tight, tight_pods, victim)
    check_recovery(spare, spare_pods, victim)
    assert tight.status()["restarts"] == 0
    fixed.reaches(phase="Running", members=3, restarts=1, limit=2 * HANG)
