"""The wheels and the command's tarballs."""

import re
import subprocess
import zipfile
from pathlib import Path

import pytest
from user import check_bench, check_first_job, environment, run, unpack

PROCESSORS = ["x86_64", "aarch64"]


def without_verbs():
    """A prefix for a command, which then cannot load libibverbs."""
    libraries = {path.resolve() for path in Path("/usr/lib").glob("**/libibverbs.so*")}
    mounts = "".join(f"mount --bind /dev/null {path} && " for path in libraries)
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts + 'exec "$@"', "sh"]


def test_the_wheel_runs_the_first_job_with_no_rust_and_no_libibverbs(artifact, tmp_path):
    programs = environment(tmp_path)
    run(programs / "pip", "install", "--no-index", artifact("*x86_64.whl"), PATH=programs)
    check_first_job(programs, tmp_path, without_verbs())
    command = [*without_verbs(), programs / "allrail", "bench", "--transport=rdma"]
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert refusal.returncode == 1 and "feature" not in refusal.stderr, refusal.stderr


@pytest.mark.parametrize("processor", PROCESSORS)
def test_auditwheel_agrees_with_the_tag(artifact, processor, tmp_path):
    wheel = artifact(f"*-cp311-abi3-manylinux_2_28_{processor}.whl")
    verdict = " ".join(run("auditwheel", "show", wheel).split())
    glibc = re.search(rf'following platform tag: "manylinux_2_(\d+)_{processor}"', verdict)
    assert glibc and int(glibc[1]) <= 28, verdict
    with zipfile.ZipFile(wheel) as files:
        (library,) = [name for name in files.namelist() if ".so" in name]
        assert b"libibverbs.so.1" in files.read(library), "it lacks RDMA"


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_command_runs_and_needs_only_an_old_glibc(artifact, processor, tmp_path):
    command = unpack(artifact(f"*-linux-{processor}.tar.gz"), tmp_path)
    needs = run("readelf", "--dynamic", "--version-info", command)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))) <= 28 and "verbs" not in needs
    assert b"libibverbs.so.1" in command.read_bytes(), "it lacks RDMA"
    assert b"/.cargo/" not in command.read_bytes(), "it names the builder's folders"
    if processor == "x86_64":
        check_bench(*without_verbs(), command)
    else:
        assert run("qemu-aarch64", command, "--version").startswith("allrail ")
