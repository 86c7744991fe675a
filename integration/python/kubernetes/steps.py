"""The log of the elastic example, which checks each sum and prints the weights after each step."""

import re
import subprocess

from cluster import HANG, manifest, until

STEP = re.compile(r"step (\d+) on (\d+) members: (\d+) applied, weights (\w+)")


def example(name, **spec):
    """Its pods are spread over the nodes, and leave CPU time for those."""
    job = manifest(name, "exec /examples/elastic 1000000", elastic=True, maxReplicas=4, **spec)
    spread(job)["containers"][0]["resources"] = {"limits": {"cpu": "100m"}}
    return job


def spread(job):
    """Returns the pods' spec."""
    workers = {"allrail.dev/job": job["metadata"]["name"], "allrail.dev/role": "worker"}
    constraint = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
    constraint |= {"whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor"}
    pod = job["spec"]["template"]["spec"]
    pod["topologySpreadConstraints"] = [constraint | {"labelSelector": {"matchLabels": workers}}]
    return pod


def follow(job, pod, path):
    """Returns a function that gives the pod's whole log, once the pod has ended."""
    job.await_start(pod)
    with path.open("w") as log:
        command = ["kubectl", "logs", "--namespace", job.namespace.name, "--follow", pod]
        follower = subprocess.Popen(command, stdout=log)
    until(lambda: path.stat().st_size)

    def whole():
        follower.wait(HANG)
        return path.read_text()

    return whole


def takes_steps(job, pod, size, limit=HANG):
    def latest():
        step = STEP.search(job.log(pod, "--tail=1"))
        return int(step[1]) if step and int(step[2]) == size else 0

    first = until(latest, limit)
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
