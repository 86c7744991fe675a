//! `allrail doctor`.

use crate::puppets::{JobEnvironment, allrail};
use allrail_integration::{Process, own_address};

/// Runs `allrail doctor`, and returns whether it succeeded and what it printed.
fn doctor(variables: &[(&str, &str)]) -> (bool, String) {
    let (status, lines, _) =
        Process::start(allrail(&["doctor"]).envs(variables.iter().copied())).finish();
    (status.success(), lines.join("\n"))
}

#[test]
fn each_fault_comes_with_its_remedy() {
    let (environment, _coordinator) = JobEnvironment::standalone(2);
    let there = ("ALLRAIL_COORDINATOR", environment.get("ALLRAIL_COORDINATOR"));
    let nowhere = own_address();
    let (fine, text) = doctor(&[there, ("ALLRAIL_TIMOUT", "5")]);
    for part in [
        "answers, and takes the token",
        "ALLRAIL_TIMOUT is not a setting",
        "open files",
        "core",
        "rdma",
    ] {
        assert!(fine && text.contains(part), "{text}");
    }
    for (variables, fault, remedy) in [
        (&[there, ("ALLRAIL_TOKEN", "other")][..], "refuses this host", "the same ALLRAIL_TOKEN"),
        (
            &[(there.0, &nowhere), ("ALLRAIL_STANDALONE", "1")],
            "nothing listens at",
            "start `allrail coordinator`",
        ),
        (&[("OTEL_EXPORTER_OTLP_ENDPOINT", &nowhere)], "FAULT collector", "start the collector"),
        (&[("ALLRAIL_METRICS", "yes")], "expected :port", "correct or unset it"),
    ] {
        let (fine, text) = doctor(variables);
        assert!(!fine && text.contains(fault) && text.contains(remedy), "{text}");
    }
}
