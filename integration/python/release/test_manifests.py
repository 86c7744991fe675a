"""The chart, the workflow and the Compose file, as far as they can be checked without a service."""

import json
import re
import tomllib
from pathlib import Path

from user import ROOT, run

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]


def test_the_chart_has_the_definition_and_names_this_releases_image(artifact):
    chart = artifact(f"allrail-{VERSION}.tgz")
    run("helm", "lint", "--strict", chart)
    manifests = run("helm", "template", "--include-crds", "--kube-version=1.34.0", chart)
    assert f'image: "allrail:{VERSION}"' in manifests and "collectivejobs.allrail.dev" in manifests
    assert artifact(f"allrail-{VERSION}-image.tar")


def test_actionlint_accepts_the_workflow():
    assert run("actionlint", cwd=ROOT) == ""


def test_compose_accepts_its_file_whose_mounts_exist_and_whose_ports_are_on_loopback():
    compose = ["docker-compose", "--file", ROOT / "observability/compose.yaml"]
    services = json.loads(run(*compose, "config", "--format=json"))["services"]
    assert set(services) == {"jaeger", "prometheus", "grafana"}
    for service in services.values():
        mounts = {mount["target"]: Path(mount["source"]) for mount in service.get("volumes", [])}
        assert all(source.exists() for source in mounts.values())
        settings = json.dumps([service.get("command"), service.get("environment")])
        for path in re.findall(r"/etc/allrail/[\w.]+", settings):
            assert (mounts.get(path) or mounts["/etc/allrail"] / Path(path).name).is_file()
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert (service.get("network_mode") == "host") == ("127.0.0.1" in settings)
