"""Plants one bug at a time in a copy of the source, and checks that the simulator finds each."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ELASTIC = "crates/actors/coordinator/src/elastic"
BUGS = [
    (
        "a commit is announced without being saved",
        f"{ELASTIC}/rounds.rs",
        "self.save();",
        "",
    ),
    (
        "an epoch is announced without being saved",
        f"{ELASTIC}/epochs.rs",
        "self.save();",
        "",
    ),
    (
        "a step is committed with one vote missing",
        f"{ELASTIC}/rounds.rs",
        "votes.len() < self",
        "votes.len() + 1 < self",
    ),
    (
        "a vote of an earlier epoch counts",
        f"{ELASTIC}/rounds.rs",
        "epoch == self.durable.epoch",
        "epoch <= self.durable.epoch",
    ),
    (
        "a restart in the middle of a regroup is overlooked",
        f"{ELASTIC}/rounds.rs",
        "_ if !self.takes_part(seat, epoch) => return,",
        "number if number == 0 || !self.takes_part(seat, epoch) => return,",
    ),
    (
        "a member may return to a coordinator that has been replaced",
        f"{ELASTIC}/takeover.rs",
        "if term > self.term {",
        "if term > self.term + 1 {",
    ),
    (
        "a takeover repeats the step that is in doubt",
        f"{ELASTIC}/takeover.rs",
        "self.durable.step += u64::from(!approvers.is_empty());",
        "",
    ),
    (
        "a member takes any new epoch for a refusal",
        "crates/actors/membership/src/state/elastic.rs",
        "Action::Decided(epoch.step > vote.step)",
        "Action::Decided(epoch.number == vote.epoch)",
    ),
    (
        "frames of an earlier epoch are not dropped",
        "crates/data/channels/src/lib.rs",
        "if new && header.epoch != self.epoch",
        "if new && header.epoch > self.epoch",
    ),
    (
        "a seat's new member inherits the frame numbers of the last",
        "crates/data/channels/src/lib.rs",
        "*channel = Channel { listed: channel.listed, ..Channel::default() };",
        "(channel.closed, channel.opened) = (false, false);",
    ),
    (
        "a link is closed for its silence, though it is the last",
        "crates/data/channels/src/monitor.rs",
        "LinkEvent::LinkSilent(peer, link.info)",
        "LinkEvent::Fence(link.id, FenceReason::Silent)",
    ),
    (
        "only the peer's program can show that a link lives",
        "crates/data/channels/src/monitor.rs",
        "self.link(id).watchdog.observe(health);",
        "drop(health);",
    ),
    (
        "a coordinator that hears nobody drops everybody",
        f"{ELASTIC}/silence.rs",
        "self.is_stable() && self.can_continue(Some(seat))",
        "self.occupants.contains_key(&seat)",
    ),
    (
        "a barrier goes on waiting in a new epoch",
        "crates/actors/barrier/src/state.rs",
        "self.regrouped = Some((epoch, error));",
        "self.regrouped = Some((epoch * 0, error));",
    ),
]


def main() -> None:
    target = Path(sys.argv[1]).resolve()
    copy = target / "planted"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(
        ".",
        copy,
        symlinks=True,
        ignore=shutil.ignore_patterns("target", ".git"),
        copy_function=shutil.copy,
    )
    # In the same folder, cargo would take what is built here for a build of the real source.
    variables = os.environ | {"CARGO_TARGET_DIR": str(target / "planted-build"), "SEEDS": "5000"}
    command = ["cargo", "test", "--locked", "--test", "simulator"]
    missed = 0
    for title, name, right, wrong in BUGS:
        source = (copy / name).read_text()
        if source.count(right) != 1:
            sys.exit(f"{name} does not have {right!r} once")
        (copy / name).write_text(source.replace(right, wrong))
        run = subprocess.run(command, cwd=copy, env=variables, capture_output=True, text=True)
        (copy / name).write_text(source)
        found = re.search(r"panicked at .*\n(.{,70})[\s\S]*SEED=(\d+)", run.stdout)
        print(f"{title}: " + (f"seed {found[2]}: {found[1]}" if found else "MISSED"), flush=True)
        missed += not found
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
