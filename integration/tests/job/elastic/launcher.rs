//! `allrail run --min-size`.

use super::{EXAMPLE, History};
use crate::puppets::allrail;
use allrail_integration::Process;
use rustix::process::{Pid, Signal, kill_process};
use std::os::unix::process::CommandExt;

fn kill_child(launcher: &Process, text: &str) {
    kill_process(child(launcher, text), Signal::KILL).unwrap();
}

/// The launcher's child whose arguments or variables have `text`.
fn child(launcher: &Process, text: &str) -> Pid {
    let has_it = |pid: &i32| {
        let read = |file| {
            String::from_utf8_lossy(
                &std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default(),
            )
            .into_owned()
        };
        read("status").contains(&format!("\nPPid:\t{}\n", launcher.id()))
            && (read("cmdline") + &read("environ")).contains(text)
    };
    let mut all = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Pid::from_raw(all.find(has_it).unwrap()).unwrap()
}

#[test]
fn it_restarts_ranks_within_its_budget_and_its_coordinator_without_one() {
    let flags = [
        "run",
        "-n",
        "3",
        "--min-size",
        "2",
        "--restarts",
        "1",
        "--no-prefix",
        EXAMPLE,
        "1000000000",
    ];
    let mut launcher = Process::start(&mut allrail(&flags));
    let mut history = History::default();
    let mut lines = 0..;
    let mut await_size = |launcher: &Process, size| {
        let first = history.steps.len() as u64;
        while !matches!(history.note(lines.next().unwrap(), &launcher.line()), (step, now) if step > first && now == size)
        {
        }
    };
    await_size(&launcher, 3);
    kill_child(&launcher, "--state");
    kill_child(&launcher, "ALLRAIL_NAME=worker-0");
    launcher.logged("worker-0 was killed by SIGKILL; it is started again, which leaves 0 restarts");
    while !launcher.logged("epoch").contains("has 3 members") {}
    await_size(&launcher, 3);
    kill_child(&launcher, "ALLRAIL_NAME=worker-1");
    launcher.logged("no restart is left");
    await_size(&launcher, 2);
    kill_child(&launcher, "ALLRAIL_NAME=worker-2");
    let (status, _, log) = launcher.finish();
    assert!(
        status.code() == Some(137) && log.ends_with("worker-2 was killed by SIGKILL\n"),
        "{log}"
    );
}

#[test]
fn every_line_about_a_killed_member_calls_it_by_its_name() {
    let flags = ["run", "-n3", "--min-size=2", "--restarts=0", EXAMPLE, "1000000000"];
    let launcher = Process::start(&mut allrail(&flags));
    while !launcher.logged("epoch").contains("has 3 members") {}
    kill_child(&launcher, "ALLRAIL_NAME=worker-1");
    let line = launcher.logged("has 2 members from step");
    assert!(line.contains("since worker-1 is lost") && !line.contains("rank"), "{line}");
}

#[test]
fn it_succeeds_when_the_job_finishes_and_refuses_sizes_that_do_not_fit() {
    let (status, lines, log) =
        Process::start(&mut allrail(&["run", "-n", "3", "--min-size", "3", EXAMPLE, "4"])).finish();
    assert!(status.success() && lines.len() == 12, "{log}");
    let refusal =
        Process::start(&mut allrail(&["run", "-n", "3", "--max-size", "2", EXAMPLE])).finish().2;
    assert!(refusal.contains("must be from --min-size 1 to --max-size 2"), "{refusal}");
}

#[test]
fn it_ends_a_frozen_rank_once_the_job_has_finished_without_it() {
    let script = r#"[ "$RANK" = 0 ] && exec "$0" 2; kill -STOP $$"#;
    let mut run = allrail(&["run", "-n", "2", "--min-size", "1", "sh", "-c", script, EXAMPLE]);
    let (status, lines, log) = Process::start(&mut run).finish();
    assert!(status.success() && lines.len() == 2, "{log}");
}

#[test]
fn ctrl_z_stops_the_coordinator_too() {
    // As a shell would start it. The tests' own group may be an orphan, in which SIGTSTP does nothing.
    let mut run = allrail(&["run", "-n1", "--min-size=1", EXAMPLE, "1000000000"]);
    let launcher = Process::start(run.process_group(0));
    launcher.line();
    let status = format!("/proc/{}/status", child(&launcher, "--state"));
    let deadline = std::time::Instant::now() + allrail_integration::TEST_TIMEOUT;
    launcher.signal(Signal::TSTP);
    while !std::fs::read_to_string(&status).unwrap().contains("(stopped)") {
        assert!(std::time::Instant::now() < deadline, "it runs on");
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}
