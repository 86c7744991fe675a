"""Elastic jobs, whose example checks each sum and prints the weights after each step."""

import re
import signal
import subprocess
import urllib.request

import pytest
from cluster import HANG, Refused, manifest, until

STEP = re.compile(r"step (\d+) on (\d+) members: (\d+) applied, weights (\w+)")


def start(namespace, tmp_path, manifest, **spec):
    namespace.volume(tmp_path / f"{manifest['metadata']['name']}-coordinator")
    return namespace.start(manifest, **spec)


def takes_steps(job, pod, size):
    def latest():
        step = STEP.search(job.log(pod, "--tail=1"))
        return int(step[1]) if step and int(step[2]) == size else 0

    first = until(latest)
    until(lambda: latest() > first)


def check_steps(logs):
    """Nobody has missed or repeated a step, and all have the same weights after each."""
    known = {}
    for log in logs:
        steps = [(int(number), *rest) for number, *rest in STEP.findall(log)]
        assert [step[0] for step in steps] == list(range(steps[0][0], steps[-1][0] + 1))
        for number, size, applied, weights in steps:
            assert int(applied) == number + 1
            assert known.setdefault(number, (size, weights)) == (size, weights)


def metrics(operator, pod):
    # A new pod can take the lease before the kubelet has published its address.
    address = until(lambda: operator.get("pod", pod)["status"].get("podIP"))
    with urllib.request.urlopen(f"http://{address}:8080/metrics", timeout=HANG) as page:
        return page.read().decode()


def leader(operator):
    return operator.get("lease", "allrail-operator")["spec"].get("holderIdentity", "").split("_")[0]


def test_survivors_keep_their_processes_through_scaling_and_losses(namespace, operator, tmp_path):
    job = start(namespace, tmp_path, namespace.example("elastic"))
    job.reaches(phase="Running", members=2)
    founders = job.pods()

    job.scale(6)
    job.reaches(members=6)
    takes_steps(job, founders[0], 6)
    leaver = job.pods()[5]
    with (tmp_path / "leaver").open("w") as log:
        follow = ["kubectl", "logs", "--namespace", namespace.name, "--follow", leaver]
        follower = subprocess.Popen(follow, stdout=log)
        until(lambda: (tmp_path / "leaver").stat().st_size)
        job.scale(3)
        follower.wait(HANG)
    assert "lastFailure" not in job.reaches(members=3, replicas=3, restarts=0)
    until(lambda: len(job.pods()) == 3)
    takes_steps(job, founders[0], 3)
    assert f"Draining: pod {leaver} leaves after this step" in job.events()

    def replaced(act):
        victim = job.pods()[2]
        epoch = job.status()["epoch"]
        act(victim)
        until(lambda: victim not in job.pods())
        status = job.reaches(lambda status: status["epoch"] > epoch, members=3)
        takes_steps(job, founders[0], 3)
        return victim, status

    _, status = replaced(lambda pod: namespace.kubectl("delete", "pod", pod))
    assert status["restarts"] == 0
    victim, status = replaced(lambda pod: job.signal(pod, signal.SIGKILL))
    assert status["restarts"] == 1 and victim in status["lastFailure"]
    assert victim in namespace.kubectl("get", "collectivejobs")

    survivors = job.pods()
    namespace.kubectl("delete", "pod", *job.pods("coordinator"))
    takes_steps(job, founders[0], 3)

    old = leader(operator)
    assert 'allrail_operator_jobs{phase="Running"} 1' in metrics(operator, old)
    operator.kubectl("delete", "pod", old)
    new = until(lambda: (name := leader(operator)) != old and name)
    until(lambda: re.search("reconcile_seconds_count [1-9]", metrics(operator, new)))
    assert job.status() == status
    job.scale(4)
    job.reaches(members=4, restarts=1)
    takes_steps(job, founders[0], 4)

    assert job.pods()[:3] == survivors and survivors[:2] == founders
    for pod in survivors:
        assert namespace.get("pod", pod)["status"]["containerStatuses"][0]["restartCount"] == 0
    logs = [job.log(pod) for pod in job.pods()]
    assert STEP.search(logs[0])[1] == "0"
    check_steps([*logs, (tmp_path / "leaver").read_text()])

    scale = namespace.get("collectivejob", job.name, "--subresource=scale")["status"]
    assert len(namespace.get("pods", "-l", scale["selector"])["items"]) == scale["replicas"] == 4
    budget = lambda: namespace.get("poddisruptionbudget", "elastic-workers")["status"]  # noqa: E731
    until(lambda: budget()["disruptionsAllowed"] == 2)
    with pytest.raises(Refused, match="at most maxReplicas"):
        job.scale(9)
    job.delete()


def test_a_frozen_pod_is_replaced_and_its_volume_passed_on(namespace, tmp_path):
    for index in range(2):
        namespace.volume(tmp_path / f"pairs-{index}")
    script = "echo $ALLRAIL_NAME >> /data/names; exec /examples/elastic 1000000"
    job = manifest("pairs", script, elastic=True, maxReplicas=2, ranksPerPod=2)
    pod = job["spec"]["template"]["spec"]
    pod["terminationGracePeriodSeconds"] = 2
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    job = start(namespace, tmp_path, job, volumeClaim={"mountPath": "/data", "spec": claim})
    job.reaches(members=4)
    survivor, victim = job.pods()
    takes_steps(job, survivor, 4)

    job.signal(victim, signal.SIGSTOP, container=1)
    assert f"{victim}/1" in job.reaches(restarts=1)["lastFailure"]
    until(lambda: victim not in job.pods())
    job.reaches(members=4, restarts=1)
    takes_steps(job, survivor, 4)
    names = {f"{pod}/{rank}" for pod in (victim, job.pods()[1]) for rank in range(2)}
    assert set((tmp_path / "pairs-1/names").read_text().split()) == names


def test_a_job_that_loses_its_state_starts_again_and_can_then_succeed(namespace, tmp_path):
    script = 'exec /examples/elastic $([ "$ALLRAIL_JOB" = short.0 ] && echo 1000000 || echo 20)'
    job = start(
        namespace, tmp_path, manifest("short", script, elastic=True, maxReplicas=1), replicas=1
    )
    job.reaches(members=1)
    takes_steps(job, job.pods()[0], 1)
    job.signal(job.pods()[0], signal.SIGKILL)
    status = job.reaches(phase="Succeeded")
    assert "no member is left that has the state" in status["lastFailure"]
    assert "20 applied" in job.log(job.pods()[0])
    until(lambda: not job.pods("coordinator"))


def test_ranks_that_are_stopped_early_have_not_succeeded(namespace, tmp_path):
    spec = {"elastic": True, "maxReplicas": 2, "restartBudget": 1}
    job = start(namespace, tmp_path, manifest("cut", "exec /examples/elastic 1000000", **spec))
    job.reaches(members=2)
    first = job.pods()[1]
    takes_steps(job, first, 2)
    job.signal(first, signal.SIGTERM)
    assert f"{first} exited with 0" in job.reaches(members=2, restarts=1)["lastFailure"]
    for pod in until(lambda: first not in (pods := job.pods()) and pods):
        job.signal(pod, signal.SIGTERM)
    job.reaches(phase="Failed")


def test_a_job_resumes_from_its_checkpoint_after_losing_all_pods_and_after_a_restart(
    namespace, tmp_path
):
    namespace.volume(tmp_path / "kept-0")
    script = "ALLRAIL_CHECKPOINTS=/data ALLRAIL_CHECKPOINT_INTERVAL=100ms /examples/elastic 1000000"
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    spec = {"replicas": 1, "volumeClaim": {"mountPath": "/data", "spec": claim}}
    job = manifest("kept", f"exec env {script}", elastic=True, maxReplicas=1)
    job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 2
    job = start(namespace, tmp_path, job, **spec)

    def saved_step():
        files = (tmp_path / "kept-0").glob("*.safetensors")
        return max((int(file.stem.removeprefix("step-")) for file in files), default=0)

    def suspend_and_resume(_):
        job.change(suspend=True)
        until(lambda: not job.pods() and not job.pods("coordinator"))
        job.change(suspend=False)

    def resumes_after(act):
        (old,) = job.pods()
        saved = until(saved_step)
        act(old)
        (new,) = until(lambda: old not in (pods := job.pods()) and pods)
        until(lambda: namespace.get("pod", new)["status"]["phase"] == "Running")
        log = until(lambda: STEP.search(log := job.log(new)) and log)
        check_steps([log])
        assert int(STEP.search(log)[1]) >= saved

    job.reaches(members=1)
    resumes_after(lambda pod: job.signal(pod, signal.SIGKILL))
    resumes_after(suspend_and_resume)
