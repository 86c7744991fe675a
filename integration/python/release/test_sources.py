"""The ways to build from source. Git's URL leads to the latest commit, not to the working tree."""

import os
from pathlib import Path

import pytest
from user import ROOT, check_bench, check_first_job, environment, run

URL = f"file://{ROOT}"
# They share their dependencies, which saves minutes.
BUILDS = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "installs"


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_pip_builds_it(artifact, tmp_path, source):
    is_shallow = run("git", "rev-parse", "--is-shallow-repository", cwd=ROOT) == "true\n"
    assert source == "sdist" or not is_shallow, "run `git fetch --unshallow`, or pip would hang"
    programs = environment(tmp_path)
    where = artifact("allrail-*[0-9].[0-9].tar.gz") if source == "sdist" else f"git+{URL}"
    install = [programs / "pip", "install", "--no-cache-dir", where]
    run(*install, cwd=tmp_path, CARGO_TARGET_DIR=BUILDS)
    check_first_job(programs, tmp_path)


def test_cargo_installs_the_command(tmp_path):
    install = ["cargo", "install", "--locked", "--git", URL, "allrail-cli", "--root", tmp_path]
    run(*install, cwd=tmp_path, CARGO_TARGET_DIR=BUILDS)
    check_bench(tmp_path / "bin/allrail")


def test_each_crate_builds_from_its_package():
    unpublished = ["--exclude=allrail-integration", "--exclude=allrail-python"]
    package = ["cargo", "package", "--locked", "--allow-dirty", "--workspace", *unpublished]
    run(*package, cwd=ROOT, CARGO_TARGET_DIR=BUILDS)
    assert list(BUILDS.glob("package/allrail-cli-*.crate"))
