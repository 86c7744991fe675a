"""Jobs that resume from the volume that their spec names."""

import signal

import pytest
from cluster import IMAGE, Refused, manifest, until
from steps import STEP, check_steps, example, follow, takes_steps


def first_step(job, size):
    job.reaches(members=size)
    takes_steps(job, job.pods()[0], size)
    logs = [job.log(pod) for pod in job.pods()]
    check_steps(logs)
    return int(STEP.search(logs[0])[1])


def test_an_elastic_job_resumes_after_a_suspension_a_preemption_and_a_crash(namespace, tmp_path):
    job = example("kept", minReplicas=2)
    pod = job["spec"]["template"]["spec"]
    pod["containers"][0]["resources"]["requests"] = {"cpu": "100m"}
    # The template may use the same claim.
    claim = namespace.claim(tmp_path / "shared")
    pod["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    job = namespace.start(job, checkpoints={"claimName": claim})
    assert first_step(job, 2) == 0

    def last_step(stop):
        logs = [follow(job, pod, tmp_path / pod) for pod in job.pods()]
        stop()
        return max(int(STEP.findall(log())[-1][0]) for log in logs)

    last = last_step(lambda: job.change(suspend=True))
    job.reaches(phase="Suspended", replicas=0)
    job.change(suspend=False)
    assert first_step(job, 2) == last + 1

    # Pods of a higher priority take the workers' room on every node.
    urgent = f"urgent-{namespace.name}"
    namespace.kubectl("create", "priorityclass", urgent, "--value=1000")
    intruder = manifest("intruder", "exec sleep 1000", replicas=3)
    cpus = int(namespace.get("node", "node-1")["status"]["allocatable"]["cpu"])
    container = {"name": "main", "image": IMAGE, "command": ["sleep", "1000"]}
    container["resources"] = {"requests": {"cpu": f"{1000 * cpus - 70}m"}}
    intruder["spec"]["template"]["spec"] = {"containers": [container], "priorityClassName": urgent}
    last = last_step(lambda: namespace.start(intruder))
    job.says("Insufficient cpu")
    namespace.kubectl("delete", "collectivejob", "intruder")
    job.change(checkpoints={"interval": "100ms"})
    assert first_step(job, 2) == last + 1
    assert job.status()["restarts"] == 0

    for pod in (old := job.pods()):
        job.signal(pod, signal.SIGKILL)
    until(lambda: not set(old) & set(job.pods()))
    assert first_step(job, 2) > last
    with pytest.raises(Refused, match="cannot be changed"):
        job.change(checkpoints=None)


def test_workers_save_though_their_coordinator_is_stopped_and_has_no_successor(namespace, tmp_path):
    job = namespace.start(
        example("last"), checkpoints={"claimName": namespace.claim(tmp_path / "v")}
    )
    first_step(job, 2)
    logs = [follow(job, pod, tmp_path / pod) for pod in job.pods()]
    namespace.kubectl("create", "quota", "none", "--hard=pods=0")
    namespace.kubectl("delete", "pod", *job.pods("coordinator"), "--wait=false")
    takes_steps(job, job.pods()[0], 2)
    namespace.kubectl("delete", "pod", *job.pods(), "--wait=false")
    last = max(int(STEP.findall(log())[-1][0]) for log in logs)
    assert (tmp_path / f"v/last/step-{last + 1:012}.safetensors").exists()
    until(lambda: not job.pods("coordinator"))


def test_a_job_resumes_after_it_is_applied_again_and_after_its_record_is_lost(namespace, tmp_path):
    checkpoints = {"claimName": namespace.claim(tmp_path / "shared"), "interval": "1s"}
    again = example("again", checkpoints=checkpoints)
    pause = {"preStop": {"sleep": {"seconds": 5}}}
    again["spec"]["template"]["spec"]["containers"][0]["lifecycle"] = pause
    job = namespace.start(again)
    first_step(job, 2)
    logs = [follow(job, pod, tmp_path / pod) for pod in job.pods()]
    namespace.kubectl("delete", "collectivejob", "again")
    job = namespace.start(again)
    job.says("of a deleted job")
    last = max(int(STEP.findall(log())[-1][0]) for log in logs)
    assert first_step(job, 2) == last + 1 and job.status()["restarts"] == 0

    old = job.pods()
    namespace.kubectl("delete", "configmap", "again-state")
    until(lambda: not set(old) & set(job.pods()))
    assert first_step(job, 2) > last and job.status()["restarts"] == 1


def test_a_bad_interval_is_named_and_uses_no_restart(namespace):
    job = namespace.start(example("typo"), checkpoints={"claimName": "any", "interval": "banana"})
    job.says("checkpoints.interval")
    assert not job.pods() and job.status()["restarts"] == 0


def test_a_fixed_job_finds_its_folder_again_after_a_restart(namespace, tmp_path):
    saved = "$ALLRAIL_CHECKPOINTS/$RANK"
    script = f"[ ! -e {saved} ] || exec cat {saved}; echo $ALLRAIL_JOB >{saved}; exit 1"
    checkpoints = {"claimName": namespace.claim(tmp_path / "shared")}
    job = manifest("again", f"mkdir -p $ALLRAIL_CHECKPOINTS; {script}", replicas=1)
    job = namespace.start(job, checkpoints=checkpoints)
    job.reaches(phase="Succeeded", restarts=1)
    assert job.log(job.pods()[0]) == (tmp_path / "shared/again/0").read_text() == "again.0\n"


def test_a_volume_that_cannot_be_written_fails_the_job_at_once(namespace, tmp_path):
    claim = namespace.claim(tmp_path / "locked")
    (tmp_path / "locked").chmod(0o755)
    job = namespace.start(example("locked", restartBudget=0), checkpoints={"claimName": claim})
    assert "Permission denied" in job.reaches(phase="Failed")["lastFailure"]
