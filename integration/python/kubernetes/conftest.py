"""Installs the chart on the node that integration/kubernetes/cluster.sh has made."""

import contextlib
import itertools
import socket
from pathlib import Path

import pytest
from cluster import HANG, IMAGE, ROOT, Namespace, Refused, load_image, run

_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--binaries", type=Path, help="the folder with allrail and allrail-operator")


@pytest.fixture(scope="session")
def operator(request, tmp_path_factory):
    """The operator's namespace."""
    assert socket.gethostname() == "node", "run `just test-k8s`, which makes a cluster of its own"
    built = request.config.getoption("--binaries")
    programs = {f"bin/{name}": built / name for name in ("allrail", "allrail-operator")}
    programs["examples/elastic"] = built / "examples/elastic"
    load_image(tmp_path_factory.mktemp("image"), IMAGE, programs)
    system = Namespace("allrail")
    chart = ROOT / "services/operator/chart"
    wait = ["--wait", f"--timeout={HANG}s"]
    run("helm", "install", "allrail", chart, "--namespace=allrail", "--set=replicas=2", *wait)
    return system


@pytest.fixture
def namespace(operator):
    """Its state is printed at the end, which pytest shows if the test has failed."""
    own = Namespace(f"test-{next(_numbers)}")
    yield own
    print(own.kubectl("get", "collectivejobs,pods,events"))
    print(operator.kubectl("logs", "--selector=app.kubernetes.io/name", "--tail=30"))
    with contextlib.suppress(Refused):
        each = ["--all-containers", "--prefix", "--tail=8", "--ignore-errors"]
        print(own.kubectl("logs", "--selector=allrail.dev/job", *each))
    own.kubectl("delete", "collectivejobs", "--all")
