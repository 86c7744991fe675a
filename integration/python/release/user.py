"""What these tests do as a user would."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
BUILD_LIMIT = 3600


def run(*command, cwd=None, **variables):
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=BUILD_LIMIT,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder):
    """Makes a virtual environment, and returns the folder of its programs."""
    run(sys.executable, "-m", "venv", folder / "venv")
    return folder / "venv/bin"


def unpack(archive, folder):
    """Returns the command."""
    with tarfile.open(archive) as members:
        members.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz") / "allrail"


def check_first_job(programs, folder, prefix=()):
    """Runs the commands of the first guide, with no other programs than these and the shell's."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guides/first-job.md").read_text(), re.S)
    script = next(block for block in blocks if "sum.py" in block)
    output = run(*prefix, "env", "-i", f"PATH={programs}:/bin", "sh", "-ec", script, cwd=folder)
    assert sorted(output.splitlines()) == [f"[{n}] rank {n} of 4 got 6.0" for n in range(4)]


def check_bench(*command):
    rows = run(*command, "bench", "--sizes=8,1M", "--iterations=3").splitlines()[-2:]
    assert [row.split()[-1] for row in rows] == ["0", "0"], rows
