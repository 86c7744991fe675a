//! `allrail check-ports`.

use super::environment;
use crate::puppets::allrail;
use allrail_integration::{Fault, Lab, Process};

const COMMAND: &str = env!("CARGO_BIN_EXE_allrail-under-test");

/// Runs the command on both hosts. Returns whether it succeeded on each, and the report.
fn check(lab: &Lab, meanwhile: impl FnOnce(&Process)) -> ([bool; 2], Vec<String>) {
    let environment = environment(2, "10.0.0.1").set("ALLRAIL_TOKEN", "not-for-the-report");
    let start = |host| environment.start(lab.command(host, COMMAND).arg("check-ports"), host);
    let ranks = [0, 1].map(start);
    meanwhile(&ranks[0]);
    let [first, second] = ranks.map(|mut rank| rank.finish());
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
    let (succeeded, report) = check(&lab, |_| {});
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
    let (succeeded, report) = check(&lab, |_| {});
    assert_eq!(succeeded, [false; 2]);
    for start in
        ["ok tcp:a tcp:a heap", "FAULT tcp:b of rank 0", "FAULT tcp:b of rank 1", "ok all-reduce"]
    {
        assert_has(&report, start);
    }
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_port_that_is_down_or_dies_is_named_and_the_others_are_still_timed() {
    let lab = Lab::joined("dying", 2, "10.0.0.#/24");
    for (name, address) in [("b", "10.0.1.#/24"), ("c", "10.0.2.#/24"), ("d", "10.0.3.#/24")] {
        lab.network(name, 0..2, address);
    }
    (0..2).for_each(|host| lab.set(host, "d", Fault::Unplugged, true));
    // The first row takes seconds, and the port of the second dies meanwhile.
    lab.on(0, "tc qdisc add dev b root tbf rate 10mbit burst 32k latency 50ms");
    let (succeeded, report) = check(&lab, |first| {
        first.logged("ranks ready");
        lab.set(1, "c", Fault::Silenced, true);
    });
    assert_eq!(succeeded, [false; 2]);
    for start in [
        "FAULT tcp:d of rank 0 is down",
        "ok tcp:b tcp:b",
        "FAULT tcp:c tcp:c heap",
        "ok tcp:a tcp:a",
        "ok all-reduce",
    ] {
        assert_has(&report, start);
    }
}

#[test]
fn any_other_number_of_ranks_than_two_is_refused() {
    let (status, _, log) =
        Process::start(&mut allrail(&["run", "-n", "3", COMMAND, "check-ports"])).finish();
    assert!(!status.success() && log.contains("needs two ranks"), "{log}");
}
