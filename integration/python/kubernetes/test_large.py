"""A job of ten times the other tests' size, on nodes with slow cables."""

import pytest
from cluster import HANG, nodes, run
from steps import check_steps, example, spread, takes_steps

PODS = 30
LIMIT = 5 * HANG


@pytest.fixture
def slow_cables(namespace):
    """Each direction of each has 2 Mbit/s, behind a queue of a second."""
    shaper = ["root", "tbf", "rate", "2mbit", "burst", "4k", "latency", "1s"]
    for node in nodes():
        node.restore()
        run("tc", "qdisc", "add", "dev", node.name, *shaper)
        node.run("tc", "qdisc", "add", "dev", "eth0", *shaper)
    yield
    for node in nodes():
        run("tc", "qdisc", "delete", "dev", node.name, "root")
        node.run("tc", "qdisc", "delete", "dev", "eth0", "root")
        node.restore()


@pytest.mark.slow
def test_it_grows_outlives_its_coordinators_node_and_shrinks(namespace, slow_cables):
    manifest = example("large")
    spread(manifest)["containers"][0]["resources"] = {"limits": {"cpu": "50m"}}
    job = namespace.start(manifest, replicas=3, maxReplicas=PODS)
    job.reaches(members=3)
    victim = job.node(*job.pods("coordinator"))
    witness = next(pod for pod in job.pods() if job.node(pod).name != victim.name)
    job.scale(PODS)
    job.reaches(members=PODS, restarts=0, limit=LIMIT)
    takes_steps(job, witness, PODS)

    lost = {pod for pod in job.pods() if job.node(pod).name == victim.name}
    kept = set(job.pods()) - lost
    epoch = job.status()["epoch"]
    victim.cut_off()
    status = job.reaches(lambda status: status["epoch"] > epoch, members=PODS, limit=LIMIT)
    takes_steps(job, witness, PODS)
    assert len(lost) == PODS // 3 and kept <= set(job.pods()) and status["restarts"] <= 1
    check_steps([*map(job.log, kept), *map(victim.log, lost)])

    victim.reconnect()
    job.scale(3)
    job.reaches(members=3, restarts=status["restarts"], limit=LIMIT)
    takes_steps(job, witness, 3)
    check_steps([job.log(witness)])
