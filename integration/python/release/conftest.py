"""Tests of what `just release` has built, as a user without this checkout gets it."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--dist", type=Path, help="the folder with the release")


@pytest.fixture(scope="session")
def artifact(request):
    def find(pattern):
        found = list(request.config.getoption("--dist").resolve().glob(pattern))
        assert len(found) == 1, f"{pattern} matches {found}: run `just release`"
        return found[0]

    return find
