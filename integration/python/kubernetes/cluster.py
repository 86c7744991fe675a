"""The cluster that these tests run on, as a user of kubectl sees it."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[3]
SCRIPTS = ROOT / "integration/kubernetes"
CONTROL = "10.243.0.1"
"""The address at which pods reach the tests' own servers."""
IMAGE = "allrail:0.1.0"
HANG = 120
"""Seconds after which something counts as hung."""
OWNED = "pods,services,secrets,persistentvolumeclaims,poddisruptionbudgets,configmaps,roles"
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}


class Refused(Exception):
    pass


def run(*command, given=None):
    done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=2 * HANG)
    if done.returncode:
        raise Refused(f"{command}: {done.stderr}")
    return done.stdout


def until(probe, limit=HANG):
    """The first true result."""
    deadline = time.monotonic() + limit
    while not (result := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.3)
    return result


class Node:
    def __init__(self, name):
        self.name = name
        self.number = name.removeprefix("node-")
        self.folder = Path(os.environ["STATE"], name)

    def run(self, *command):
        return run(SCRIPTS / "on.sh", self.number, *command)

    def cut_off(self):
        run("ip", "link", "set", self.name, "nomaster")

    def reconnect(self):
        run("ip", "link", "set", self.name, "master", "lan")

    def is_running(self):
        return Path("/proc", (self.folder / "pid").read_text().strip()).exists()

    def power_off(self):
        """Nothing tells the other nodes, not even a reset."""
        self.cut_off()
        os.kill(int((self.folder / "pid").read_text()), signal.SIGKILL)
        until(lambda: not self.is_running())

    def restore(self):
        if self.is_running():
            self.reconnect()
        else:
            run(SCRIPTS / "node.sh", self.number)
        run("kubectl", "uncordon", self.name)
        until(lambda: not run("kubectl", "get", "node", self.name, "-o=jsonpath={.spec.taints}"))

    def log(self, pod):
        """Read from its disk, which works while it is cut off."""
        (path,) = self.folder.glob(f"root/var/log/pods/*_{pod}_*/*/0.log")
        return path.read_text()


def nodes():
    return [Node(f"node-{number}") for number in (1, 2, 3)]


def import_image(archive, into=None):
    """The nodes can pull none."""
    for node in into or nodes():
        node.run("ctr", "-n", "k8s.io", "images", "import", archive)


def load_image(folder, name, programs, scripts=()):
    """`programs` maps a path in the image to a binary, which brings its libraries."""
    for path, program in programs.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        run("strip", "-o", folder / path, program)
        for library in re.findall(r"/\S+", run("ldd", program)):
            copy(library, folder / library.lstrip("/"))
    for path, script in dict(scripts).items():
        copy(script, folder / path)
    copy("/usr/bin/busybox", folder / "bin/sh")
    for applet in ("sleep", "cat", "mkdir", "nc"):
        (folder / "bin" / applet).symlink_to("sh")
    (folder / "tmp").mkdir()
    (folder / "tmp").chmod(0o1777)
    with folder.with_suffix(".tar").open("wb") as archive:
        command = [SCRIPTS / "image.sh", folder, f"docker.io/library/{name}"]
        subprocess.run(command, stdout=archive, check=True)
    import_image(archive.name)


def copy(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


class Namespace:
    """It admits only pods of the restricted profile."""

    def __init__(self, name):
        self.name = name
        run("kubectl", "create", "namespace", name)
        run("kubectl", "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")

    def kubectl(self, *words, given=None):
        return run("kubectl", "--namespace", self.name, *words, given=given)

    def get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words))

    def apply(self, manifest):
        self.kubectl("apply", "--filename=-", given=json.dumps(manifest))

    def example(self, name):
        path = ROOT / f"examples/kubernetes/{name}.yaml"
        return json.loads(self.kubectl("create", "--dry-run=client", "-o=json", "-f", path))

    def start(self, manifest, **spec):
        self.apply(manifest | {"spec": manifest["spec"] | spec})
        return Job(self, manifest["metadata"]["name"])

    def volume(self, folder, name=None):
        """Offers a folder that all nodes share to one claim, as a provisioner would."""
        folder.mkdir(exist_ok=True)
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(folder)},
            "claimRef": {"namespace": self.name, "name": name or folder.name},
        }
        metadata = {"name": f"{self.name}-{name or folder.name}"}
        self.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}
        )
        if not name:
            folder.chmod(0o777)

    def claim(self, folder, name=None):
        """Makes a claim for such a folder, and returns the claim's name."""
        self.volume(folder, name)
        metadata = {"name": name or folder.name}
        kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        self.apply(kind | {"metadata": metadata, "spec": CLAIM})
        return metadata["name"]


def manifest(name, script, **spec):
    container = {"name": "main", "image": IMAGE, "command": ["sh", "-c", script]}
    return {
        "apiVersion": "allrail.dev/v1",
        "kind": "CollectiveJob",
        "metadata": {"name": name},
        "spec": {"replicas": 2, "template": {"spec": {"containers": [container]}}, **spec},
    }


class Job:
    def __init__(self, namespace, name):
        self.namespace = namespace
        self.name = name
        self.selector = f"--selector=allrail.dev/job={name}"
        self.started = set()

    def status(self):
        return self.namespace.get("collectivejob", self.name).get("status", {})

    def reaches(self, test=lambda _: True, limit=HANG, **fields):
        def probe():
            status = self.status()
            if fields.items() <= status.items() and test(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), status

        return until(probe, limit)

    def says(self, words):
        return self.reaches(lambda status: words in status.get("message", ""))

    def change(self, **spec):
        patch = json.dumps({"spec": spec})
        self.namespace.kubectl("patch", "collectivejob", self.name, "--type=merge", "-p", patch)

    def scale(self, replicas):
        self.namespace.kubectl("scale", "collectivejob", self.name, f"--replicas={replicas}")

    def pods(self, role="worker"):
        """Their names, by index."""
        pods = self.namespace.get("pods", f"{self.selector},allrail.dev/role={role}")["items"]
        return sorted(pod["metadata"]["name"] for pod in pods)

    def await_start(self, pod):
        """A pod can be a member before its kubelet has reported that it runs."""
        if pod not in self.started:
            until(lambda: self.namespace.get("pod", pod)["status"]["phase"] != "Pending")
            self.started.add(pod)

    def log(self, pod, *flags):
        self.await_start(pod)
        return self.namespace.kubectl("logs", pod, *flags)

    def events(self):
        about = f"--field-selector=involvedObject.name={self.name}"
        events = self.namespace.get("events", about)["items"]
        return [f"{event['reason']}: {event['message']}" for event in events]

    def signal(self, pod, number, container=0):
        self.await_start(pod)
        status = self.namespace.get("pod", pod)["status"]["containerStatuses"][container]
        task = status["containerID"].removeprefix("containerd://")
        self.node(pod).run("ctr", "-n", "k8s.io", "tasks", "kill", f"--signal={number:d}", task)

    def node(self, pod):
        return Node(until(lambda: self.namespace.get("pod", pod)["spec"].get("nodeName")))

    def delete(self, *flags):
        """Returns once nothing of it is left."""
        self.namespace.kubectl("delete", "collectivejob", self.name, *flags)
        until(lambda: not self.namespace.get(OWNED, self.selector)["items"])
