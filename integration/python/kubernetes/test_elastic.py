"""Elastic jobs that are scaled, or lose pods."""

import re
import signal
import urllib.request

import pytest
from cluster import CLAIM, HANG, Refused, manifest, until
from steps import STEP, check_steps, example, follow, takes_steps


def metrics(operator, pod):
    # A new pod can take the lease before the kubelet has published its address.
    address = until(lambda: operator.get("pod", pod)["status"].get("podIP"))
    with urllib.request.urlopen(f"http://{address}:8080/metrics", timeout=HANG) as page:
        return page.read().decode()


def leader(operator):
    return operator.get("lease", "allrail-operator")["spec"].get("holderIdentity", "").split("_")[0]


def test_survivors_keep_their_processes_through_scaling_and_losses(namespace, operator, tmp_path):
    job = namespace.start(namespace.example("elastic"))
    job.reaches(phase="Running", members=2)
    founders = job.pods()

    job.scale(6)
    job.reaches(members=6)
    takes_steps(job, founders[0], 6)
    leaver = job.pods()[5]
    whole_log = follow(job, leaver, tmp_path / "leaver")
    job.scale(3)
    leaver_log = whole_log()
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
    status["attempt"]["generation"] += 1
    until(lambda: job.status() == status)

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
    check_steps([*logs, leaver_log])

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
    job = namespace.start(job, volumeClaim={"mountPath": "/data", "spec": CLAIM})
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


def test_a_job_that_loses_its_state_starts_again_and_can_then_succeed(namespace):
    script = 'exec /examples/elastic $([ "$ALLRAIL_JOB" = short.0 ] && echo 1000000 || echo 20)'
    job = namespace.start(manifest("short", script, elastic=True, maxReplicas=1), replicas=1)
    job.reaches(members=1)
    takes_steps(job, job.pods()[0], 1)
    job.signal(job.pods()[0], signal.SIGKILL)
    status = job.reaches(phase="Succeeded")
    assert "no member is left that has the state" in status["lastFailure"]
    assert "20 applied" in job.log(job.pods()[0])
    until(lambda: not job.pods("coordinator"))


def test_ranks_that_are_stopped_early_have_not_succeeded(namespace):
    spec = {"elastic": True, "maxReplicas": 2, "restartBudget": 1}
    job = namespace.start(manifest("cut", "exec /examples/elastic 1000000", **spec))
    job.reaches(members=2)
    first = job.pods()[1]
    takes_steps(job, first, 2)
    job.signal(first, signal.SIGTERM)
    assert f"{first} exited with 0" in job.reaches(members=2, restarts=1)["lastFailure"]
    for pod in until(lambda: first not in (pods := job.pods()) and pods):
        job.signal(pod, signal.SIGTERM)
    job.reaches(phase="Failed")


@pytest.mark.parametrize("cascade", ["background", "foreground"])
def test_the_workers_of_a_deleted_job_save_their_last_step_and_exit(namespace, tmp_path, cascade):
    job = example("gone", replicas=3, minReplicas=2)
    job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 100 * HANG
    job = namespace.start(job, checkpoints={"claimName": namespace.claim(tmp_path / "kept")})
    job.reaches(members=3)
    takes_steps(job, job.pods()[0], 3)
    logs = [follow(job, pod, tmp_path / pod) for pod in job.pods()]
    job.delete(f"--cascade={cascade}")
    last = max(int(STEP.findall(log())[-1][0]) for log in logs)
    assert (tmp_path / f"kept/gone/step-{last + 1:012}.safetensors").exists()


def test_a_coordinator_has_the_pull_secrets_and_rights_only_to_its_own_state(namespace):
    job = example("private")
    job["spec"]["template"]["spec"]["imagePullSecrets"] = [{"name": "workers"}]
    job = namespace.start(job)
    (coordinator,) = until(lambda: job.pods("coordinator"))
    secrets = namespace.get("pod", coordinator)["spec"]["imagePullSecrets"]
    assert secrets == [{"name": "workers"}, {"name": "registry"}]
    can_i = ["auth", "can-i", f"--as=system:serviceaccount:{namespace.name}:private-coordinator"]
    assert namespace.kubectl(*can_i, "patch", "configmap/private-state") == "yes\n"
    for deed in ("get configmap/other", "get secret/private-token", "list pods"):
        with pytest.raises(Refused):
            namespace.kubectl(*can_i, *deed.split())
