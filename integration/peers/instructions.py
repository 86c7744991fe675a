"""Counts with callgrind the instructions of an 8-byte all-reduce between two ranks."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = 200_000


def instructions(release: str, calls: int) -> int:
    """The total of the rank that runs fewer, which has spent less of them waiting."""
    with tempfile.TemporaryDirectory() as folder:
        command = [f"{release}/allrail", "run", "-n2", "valgrind", "--tool=callgrind"]
        command += [f"--callgrind-out-file={folder}/%p", f"{release}/call-mix", str(calls)]
        subprocess.run(command, capture_output=True, check=True)
        profiles = "".join(path.read_text() for path in Path(folder).iterdir())
    return min(map(int, re.findall(r"^summary: (\d+)", profiles, re.MULTILINE)))


if __name__ == "__main__":
    # The difference leaves out starting and closing.
    extra = instructions(sys.argv[1], 2 * CALLS) - instructions(sys.argv[1], CALLS)
    print(f"An all-reduce of 8 bytes takes {extra / CALLS:.0f} instructions.")
