"""Runs the commands in docs/guides, and checks that they print what the guides show."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
HANG = 180
"""Seconds after which something counts as hung."""
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
VARYING = {
    r"\d[\d.]* ?[mµ]?s\b": "TIME",
    r"job [0-9a-f]{16}": "JOB",
    r"^(\d+) +\S+ +\d+ +(?=all-reduce)": r"\1 HOST PID ",
    r"on \S+ last finished": "on HOST last finished",
    r"loss [\d.]+": "LOSS",
    r" +": " ",
}
"""What differs between two runs, and what replaces it before they are compared."""


def blocks(guide, language):
    text = (ROOT / f"docs/guides/{guide}.md").read_text()
    return [body for tag, body in FENCE.findall(text) if tag == language]


def normalize(text):
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def has_lines(output, shown):
    """Whether `output` has every line of `shown`, in any order. There, `...` is any text."""
    patterns = [".*".join(map(re.escape, line.split("..."))) for line in shown.splitlines()]
    return all(re.search(f"^{pattern}$", output, re.MULTILINE) for pattern in patterns)


def assert_shows(output, shown):
    assert has_lines(normalize(output), normalize(shown)), f"{shown}\nis not in\n{output}"


def until(probe, terminal):
    deadline = time.monotonic() + HANG
    while not (result := probe()):
        assert terminal.process.poll() is None, terminal.output()
        assert time.monotonic() < deadline, terminal.output()
        time.sleep(0.1)
    return result


class Terminal:
    """A shell that runs one block of commands."""

    def __init__(self, commands, folder, log):
        self.log = log
        inherited = {name: value for name, value in os.environ.items() if "ALLRAIL_" not in name}
        variables = inherited | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "ALLRAIL_RECORDS": str(folder),
            "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun would use the host's name.
            "PYTHONUNBUFFERED": "1",
        }
        with log.open("w") as output:
            self.process = subprocess.Popen(
                # Tests that run in the background inherit an ignored SIGINT.
                ["env", "--default-signal=INT", "bash", "-ec", commands],
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, pattern):
        return until(lambda: re.search(pattern, self.output(), re.DOTALL), self)

    def finish(self, status=0):
        assert self.process.wait(HANG) == status, self.output()
        return self.output()

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.finish(128 + signal.SIGINT)

    def job_flag(self):
        """Selects this terminal's job, since the user may have others on this host."""

        def find():
            for file in Path(f"/tmp/allrail-{os.geteuid()}/jobs").glob("*.json"):
                pid, job, _ = file.stem.split("-")
                with contextlib.suppress(ProcessLookupError):
                    if os.getsid(int(pid)) == self.process.pid:
                        return f"--job {job}"

        return until(find, self)


@pytest.fixture
def paste(tmp_path):
    """Runs commands in a new terminal, in a folder that has the checkout's examples."""
    folder = tmp_path / "checkout"
    folder.mkdir()
    (folder / "examples").symlink_to(ROOT / "examples")
    terminals = []

    def run(commands):
        terminals.append(Terminal(commands, folder, tmp_path / f"{len(terminals)}.log"))
        return terminals[-1]

    yield run
    for terminal in terminals:
        if terminal.process.poll() is None:
            os.killpg(terminal.process.pid, signal.SIGTERM)  # The launchers end their ranks.
            terminal.process.wait(HANG)


@pytest.fixture
def port():
    """A socket that is bound and does not listen keeps its port free for the test's server."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


def on_loopback(texts, port):
    return [re.sub(r"\b29[56]00\b", str(port), text).replace("head", "127.0.0.1") for text in texts]


def test_first_job(paste):
    _install, run_sum, run_mistake = blocks("first-job", "sh")
    sums, error = blocks("first-job", "text")
    assert_shows(paste(run_sum).finish(), sums)
    # On a busy host, the error may come before some rank has made the call.
    output = paste(run_mistake).finish(status=1)
    assert_shows(output, re.sub(r"\[0\]|world: .*", "...", error))
    assert "rank 1 passed 500 elements" in output and "passed 1000 elements" in output


def test_two_machines(paste, port):
    variables, run_0, doctor, run_1 = on_loopback(blocks("two-machines", "sh"), port)
    waiting, reachable, end_1, end_0 = on_loopback(blocks("two-machines", "text"), port)
    write_sum = blocks("first-job", "sh")[1].partition("allrail run")[0]
    variables += "export ALLRAIL_TRANSPORT=tcp\n"

    first = paste(write_sum + variables + run_0)
    first.wait_for("is waiting for rank 1")
    # Its status also depends on this host's limits and devices.
    check = paste(variables + doctor)
    check.process.wait(HANG)
    assert_shows(check.output(), reachable)
    assert_shows(paste(variables + run_1).finish(), end_1)
    assert_shows(first.finish(), waiting + end_0)


def test_pytorch(paste, port):
    _install, one_machine, node_0, node_1 = on_loopback(blocks("pytorch", "sh"), port)
    (training,) = blocks("pytorch", "text")

    def losses(output):
        return [float(loss) for loss in re.findall(r"step \d+ loss ([\d.]+)", output)]

    output = paste(one_machine).finish()
    assert_shows(output, training)
    assert losses(output)[-1] < losses(output)[0] / 2

    first, second = paste(node_0), paste(node_1)
    second.finish()
    assert losses(first.finish()) == pytest.approx(losses(output), abs=1e-3)


def test_surviving_failures(paste):
    run, kill, resize = blocks("surviving-failures", "sh")
    start, recovery, shrinking = blocks("surviving-failures", "text")

    job = paste(run)
    for rank in range(3):
        job.wait_for(rf"\[{rank}\] step 0 ")
    paste(kill).finish()
    job.wait_for(r"worker-2 was killed.*\[2\] step \d+ on 3 members")
    paste(f"{resize.strip()} {job.job_flag()}").finish()
    first = job.wait_for(r"has 2 members from step (\d+)\n")[1]
    for rank in range(2):
        job.wait_for(rf"\[{rank}\] step {first} on 2 members")
    output = job.press_ctrl_c()

    # Timing decides when the members change, and which of them reports it.
    shown = start + recovery + shrinking
    varying = r"(?<=step )\d+|\d+(?= samples)|\d\] allrail: epoch \d has \d"
    assert_shows(output, re.sub(varying, "...", shown))
    totals = re.findall(r"step (\d+) on \d members: (\d+) samples", output + shown)
    assert all(int(total) == 100 * (int(step) + 1) for step, total in totals), output


def test_finding_a_hang(paste):
    run, status, status_with_stack, status_afterwards = blocks("finding-a-hang", "sh")
    report, stack, records = blocks("finding-a-hang", "text")

    job = paste(run)
    flag = job.job_flag()

    def ask(command):
        return paste(f"{command.strip()} {flag}").finish()

    # The ranks have yet to reach the call, and then their rates have yet to fall to zero.
    until(lambda: has_lines(normalize(ask(status)), normalize(report)), job)
    until(lambda: has_lines(ask(status_with_stack), stack), job)
    job.press_ctrl_c()
    assert_shows(ask(status_afterwards), records)


def test_kubernetes_shows_the_files_that_the_cluster_tests_use():
    (manifest,) = blocks("kubernetes", "yaml")
    assert manifest in (ROOT / "examples/kubernetes/elastic.yaml").read_text()
    paths = re.findall(r"(?:services|examples)/\S+", "".join(blocks("kubernetes", "sh")))
    assert paths and all((ROOT / path).exists() for path in paths), paths


def test_relative_links_and_anchors_resolve():
    def prose(page):
        return FENCE.sub("", page.read_text())

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken
