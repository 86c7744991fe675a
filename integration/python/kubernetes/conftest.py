"""Installs the chart on the cluster that integration/kubernetes/cluster.sh has made."""

import contextlib
import itertools
import socket
from pathlib import Path

import pytest
from cluster import HANG, IMAGE, ROOT, Namespace, Refused, import_image, load_image, run

_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--binaries", type=Path, help="the folder with allrail and allrail-operator")
    parser.addoption("--images", type=Path, help="a folder of the Dockerfile's images, instead")
    parser.addoption("--slow", action="store_true", help="also run the tests that wait for minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: waits for minutes")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if "slow" in item.keywords])
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(scope="session")
def operator(request, tmp_path_factory):
    """The operator's namespace."""
    assert socket.gethostname() == "control", (
        "run `just test-k8s`, which makes a cluster of its own"
    )
    if images := request.config.getoption("--images"):
        import_image(images.resolve() / "allrail-0.1.0-image.tar")
    else:
        built = request.config.getoption("--binaries")
        programs = {f"bin/{name}": built / name for name in ("allrail", "allrail-operator")}
        programs["examples/elastic"] = built / "examples/elastic"
        load_image(tmp_path_factory.mktemp("image"), IMAGE, programs)
    system = Namespace("allrail")
    chart = ROOT / "services/operator/chart"
    wait = ["--wait", f"--timeout={HANG}s"]
    values = "--set=replicas=2,imagePullSecrets[0].name=registry"
    run("helm", "install", "allrail", chart, "--namespace=allrail", values, *wait)
    return system


@pytest.fixture
def namespace(operator):
    """Its state is printed at the end, which pytest shows if the test has failed."""
    own = Namespace(f"test-{next(_numbers)}")
    yield own
    print(own.kubectl("get", "collectivejobs,pods", "--output=wide"))
    print(own.kubectl("get", "events"))
    with contextlib.suppress(Refused):
        print(operator.kubectl("logs", "--selector=app.kubernetes.io/name", "--tail=30"))
    with contextlib.suppress(Refused):
        each = ["--all-containers", "--prefix", "--tail=8", "--ignore-errors"]
        print(own.kubectl("logs", "--selector=allrail.dev/job", *each))
    own.kubectl("delete", "collectivejobs", "--all")
