"""Jobs in a queue of Kueue's. These tests stand in for Kueue, and do to a Workload what it does."""

import json

import pytest
from cluster import manifest, run, until
from steps import STEP, example, follow, takes_steps

GROUP = "kueue.x-k8s.io"


@pytest.fixture(scope="module", autouse=True)
def kinds():
    for kind, scope in ("Workload", "Namespaced"), ("ResourceFlavor", "Cluster"):
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1beta2", "served": True, "storage": True}
        version |= {"schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}}}
        names = {"kind": kind, "plural": plural}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{GROUP}"},
            "spec": {"group": GROUP, "scope": scope, "names": names, "versions": [version]},
        }
        run("kubectl", "apply", "--filename=-", given=json.dumps(definition))
        run("kubectl", "wait", "--for=condition=Established", f"crd/{plural}.{GROUP}")


class Workload:
    def __init__(self, job):
        self.namespace = job.namespace
        self.name = job.reaches(lambda status: "workload" in status)["workload"]

    def get(self):
        return next(iter(self.namespace.get("workloads")["items"]), {})

    def counts(self):
        return {own["name"]: own["count"] for own in self.get().get("spec", {}).get("podSets", [])}

    def has(self, kind, value):
        conditions = self.get().get("status", {}).get("conditions", [])
        return any((own["type"], own["status"]) == (kind, str(value)) for own in conditions)

    def set(self, *kinds, **status):
        rest = {"status": "True", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        conditions = [rest | {"type": kind, "reason": "Preempted"} for kind in kinds]
        patch = json.dumps({"status": status | {"conditions": conditions}})
        flags = ["--subresource=status", "--type=merge", "--patch", patch]
        self.namespace.kubectl("patch", "workload", self.name, *flags)

    def admit(self, workers, flavors=()):
        until(lambda: self.counts() == {"worker": workers, "coordinator": 1})
        assignments = [{"name": "worker", "flavors": dict(flavors)}]
        self.set("QuotaReserved", "Admitted", admission={"podSetAssignments": assignments})


def queued(job):
    job["metadata"]["labels"] = {f"{GROUP}/queue-name": "team"}
    return job


def test_a_job_runs_only_while_it_is_admitted_and_resumes_after_a_preemption(namespace, tmp_path):
    flavor = {"apiVersion": f"{GROUP}/v1beta2", "kind": "ResourceFlavor"}
    spec = {"nodeLabels": {"kubernetes.io/hostname": "node-2"}}
    namespace.apply(flavor | {"metadata": {"name": "second"}, "spec": spec})
    checkpoints = {"claimName": namespace.claim(tmp_path / "kept")}
    job = namespace.start(queued(example("queued")), checkpoints=checkpoints)
    workload = Workload(job)
    job.says("waiting in the queue team")
    assert not job.pods() + job.pods("coordinator")

    workload.admit(2, {"cpu": "second"})
    job.reaches(phase="Running", members=2)
    assert {job.node(pod).name for pod in job.pods()} == {"node-2"}
    until(lambda: workload.has("PodsReady", True))
    job.scale(3)
    job.says("the queue has admitted only 2 pods")
    takes_steps(job, job.pods()[0], 2)

    logs = [follow(job, pod, tmp_path / pod) for pod in job.pods()]
    workload.set("QuotaReserved", "Admitted", "Evicted")
    last = max(int(STEP.findall(log())[-1][0]) for log in logs)
    workload.admit(3)
    job.reaches(phase="Running", members=3, restarts=0)
    takes_steps(job, job.pods()[0], 3)
    assert int(STEP.search(job.log(job.pods()[0]))[1]) == last + 1

    workload.set("QuotaReserved", "Admitted", "Evicted")
    until(lambda: workload.has("QuotaReserved", False))
    assert workload.has("Requeued", True) and "admission" not in workload.get()["status"]
    assert not namespace.get("pods", "--field-selector=status.phase=Running")["items"]
    job.change(suspend=True)
    until(lambda: not workload.get())


def test_a_job_that_ends_gives_its_quota_back(namespace):
    job = namespace.start(queued(manifest("short", "true")))
    workload = Workload(job)
    workload.admit(2)
    job.reaches(phase="Succeeded")
    until(lambda: workload.has("Finished", True))
