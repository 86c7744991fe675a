//! `allrail check-ports`.

use super::environment;
use crate::puppets::allrail;
use allrail_integration::{Fault, Lab, Process};

const COMMAND: &str = env!("CARGO_BIN_EXE_allrail-under-test");

/// Runs the command on both hosts. Returns whether it succeeded on each, and the report.
fn check(lab: &Lab) -> ([bool; 2], Vec<String>) {
    let environment = environment(2, "10.0.0.1").set("ALLRAIL_TOKEN", "not-for-the-report");
    let start = |host| environment.start(lab.command(host, COMMAND).arg("check-ports"), host);
    let [first, second] = [0, 1].map(start).map(|mut rank| rank.finish());
    assert!(second.1.is_empty() && !first.1.concat().contains("not-for-the-report"));
    let words = |line: &String| Vec::from_iter(line.split_whitespace()).join(" ");
    ([first.0.success(), second.0.success()], first.1.iter().map(words).collect())
}

#[track_caller]
fn assert_has(report: &[String], start: &str) {
    assert!(report.iter().any(|line| line.starts_with(start)), "no {start:?} in {report:#?}");
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn every_port_is_timed_and_one_that_is_dead_is_named() {
    let lab = Lab::joined("check", 2, "10.0.0.#/24");
    lab.network("b", 0..2, "10.0.1.#/24");
    let (succeeded, report) = check(&lab);
    assert_eq!(succeeded, [true; 2], "{report:#?}");
    for start in [
        "rank 1 on ",
        "ok network b: 10.0.1.2/24",
        "ok tcp:a tcp:a heap",
        "ok tcp:b tcp:b heap",
        "ok all-reduce",
    ] {
        assert_has(&report, start);
    }
    lab.set(1, "b", Fault::Silenced, true);
    let (succeeded, report) = check(&lab);
    assert_eq!(succeeded, [false; 2]);
    for start in
        ["ok tcp:a tcp:a heap", "FAULT tcp:b of rank 0", "FAULT tcp:b of rank 1", "ok all-reduce"]
    {
        assert_has(&report, start);
    }
}

#[test]
fn any_other_number_of_ranks_than_two_is_refused() {
    let (status, _, log) = Process::start(&mut allrail(&["check-ports", "-n", "3"])).finish();
    assert!(!status.success() && log.contains("needs two ranks"), "{log}");
}
