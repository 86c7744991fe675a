"""The command under test and the launchers, on the cluster that cluster.sh has made."""

import socket
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--allrail", type=Path, help="the command under test")
    parser.addoption("--tools", type=Path, help="the folder with mpi, mpich and intel-mpi")


@pytest.fixture(scope="session", autouse=True)
def cluster():
    assert socket.gethostname() == "head", "run `just test-launchers`, which makes its own cluster"


@pytest.fixture
def bench(request):
    allrail = request.config.getoption("--allrail").resolve()
    return [allrail, "bench", "--json", "--sizes=8", "--iterations=3"]


@pytest.fixture
def across(request):
    """Commands that start a rank on each of the two nodes of a Slurm allocation."""
    mpi = mpis(request.config.getoption("--tools"))
    return {
        "mpich": [*mpi["mpich"], "-n", "2", "-ppn", "1"],
        "intel": [*mpi["intel"], "-n", "2", "-ppn", "1"],
        "open-mpi": [*mpi["open-mpi"], "-n", "2", "--map-by", "node"],
    }


@pytest.fixture
def local(request):
    """Commands that start three ranks on one host. Left to itself, `bench` would start two."""
    mpi = mpis(request.config.getoption("--tools"))
    torchrun = Path(sys.executable).with_name("torchrun")
    return {
        "mpich": [*mpi["mpich"], "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "3"],
        "intel": [*mpi["intel"], "-bootstrap", "fork", "-hosts", "127.0.0.1", "-n", "3"],
        "open-mpi": [*mpi["open-mpi"], "--oversubscribe", "-n", "3"],
        "torchrun": [torchrun, "--nproc-per-node=3", "--no-python"],
        "srun": ["srun", "--nodes=1", "--ntasks=3"],
        "srun-pmi2": ["srun", "--nodes=1", "--ntasks=3", "--mpi=pmi2"],
    }


def mpis(tools):
    intel = tools / "intel-mpi"
    variables = [f"I_MPI_ROOT={intel}", f"LD_LIBRARY_PATH={intel}/lib"]
    return {
        "mpich": [tools / "mpich/bin/mpiexec"],
        "intel": ["env", *variables, intel / "bin/mpiexec.hydra"],
        "open-mpi": [tools / "mpi/bin/mpiexec", "--allow-run-as-root", "--bind-to", "none"],
    }
