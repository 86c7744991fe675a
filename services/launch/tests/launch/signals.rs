//! Signals and terminals.

use crate::harness::{Launcher, is_dead, is_stopped, until};
use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use std::fs::File;
use std::io::Write;

/// Ranks that print each signal they get, and otherwise ignore it.
const ECHO_SIGNALS: &str = r#"
    for name in INT TERM HUP QUIT USR1 USR2; do trap "echo $name" $name; done
    ulimit -c 0; ready; await leave
"#;

#[test]
fn each_signal_reaches_each_rank_once() {
    for (signal, name, code) in [
        (Signal::INT, "INT", 130),
        (Signal::TERM, "TERM", 143),
        (Signal::QUIT, "QUIT", 131),
        (Signal::HUP, "HUP", 129),
        (Signal::USR1, "USR1", 0),
        (Signal::USR2, "USR2", 0),
    ] {
        // The tests themselves may run under nohup.
        let mut job = Launcher::through(&["env", "--default-signal=HUP"], 2, ECHO_SIGNALS).start();
        job.ranks::<2>();
        job.signal(signal);
        until(name, || job.sorted_lines("stdout").len() >= 2);
        job.touch("leave");
        assert_eq!(job.end().0, code);
        assert_eq!(job.sorted_lines("stdout"), [format!("[0] {name}"), format!("[1] {name}")]);
    }
}

#[test]
fn ranks_that_ignore_a_terminating_signal_are_killed() {
    let mut job = Launcher::new(2, ECHO_SIGNALS).start();
    let ranks = job.ranks::<2>();
    job.signal(Signal::TERM);
    assert_eq!(job.end(), (143, "interrupted by SIGTERM".into()));
    assert!(ranks.into_iter().all(is_dead));
}

#[test]
fn a_job_under_nohup_survives_a_hangup() {
    let mut job = Launcher::through(&["nohup"], 1, "ready; await leave").start();
    job.ranks::<1>();
    job.signal(Signal::HUP);
    job.touch("leave");
    assert_eq!(job.end().0, 0);
}

#[test]
fn ranks_stop_and_resume_with_the_launcher() {
    let job = Launcher::new(2, "ready; exec sleep 100").start();
    let all = [&job.ranks::<2>()[..], &[job.pid()]].concat();
    for _ in 0..2 {
        job.signal(Signal::TSTP);
        until("all stop", || all.iter().copied().all(is_stopped));
        job.signal(Signal::CONT);
        until("all resume", || !all.iter().copied().any(is_stopped));
    }
}

#[test]
fn on_a_terminal_rank_zero_reads_and_only_the_first_ctrl_c_is_forwarded() {
    let keyboard = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
    let mut keyboard = File::from(keyboard.unwrap());
    pty::unlockpt(&keyboard).unwrap();
    let name = pty::ptsname(&keyboard, []).unwrap();
    let flags = OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(name, OFlags::RDWR | flags, Mode::empty()).unwrap();

    let script = format!("read line && echo $line; {ECHO_SIGNALS}");
    let mut job = Launcher::through(&["setsid", "--ctty"], 2, &script);
    job.command.stdin(terminal);
    let mut job = job.start();
    keyboard.write_all(b"typed\n").unwrap();
    job.ranks::<2>();
    keyboard.write_all(b"\x03").unwrap();
    until("both are interrupted", || job.sorted_lines("stdout").len() >= 3);
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(job.end(), (130, "interrupted by SIGINT".into()));
    assert_eq!(job.sorted_lines("stdout"), ["[0] INT", "[0] typed", "[1] INT"]);
}
