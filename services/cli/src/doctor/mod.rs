//! `allrail doctor`: checks this host and the settings, and prints a remedy for each problem.

mod finding;
mod host;
mod services;

use crate::common::CommandResult;
use allrail_settings::{Config, Environment, Settings};
use finding::Finding::{self, Fault, Pass, Warning};
use std::io::Write;

pub fn main() -> CommandResult {
    let environment = allrail_settings::environment();
    // Unlike a rank, this command may have no rank or world size in its environment.
    let config = Config::resolve_node(Settings::new(), &environment);
    let coordinator = |config| services::coordinator(config, &environment);
    let checks: [(_, &dyn Fn() -> Vec<Finding>); _] = [
        ("settings", &|| settings(&config, &environment)),
        ("network", &host::network),
        ("rdma", &host::rdma),
        ("limits", &host::limits),
        ("cpu", &host::cpu),
        ("coordinator", &|| config.iter().map(coordinator).collect()),
        ("collector", &|| vec![services::collector()]),
    ];
    let mut faults = false;
    for (topic, check) in checks {
        for finding in check() {
            faults |= matches!(finding, Fault(..));
            write!(std::io::stdout(), "{}", finding.lines(topic))?;
        }
    }
    Ok(faults.into())
}

/// Describes this host's devices, limits and processors, as the command would.
pub fn describe_host() -> String {
    let topics = [
        ("network", host::network()),
        ("rdma", host::rdma()),
        ("limits", host::limits()),
        ("cpu", host::cpu()),
    ];
    topics.iter().flat_map(|(topic, all)| all.iter().map(|finding| finding.lines(topic))).collect()
}

fn settings(config: &allrail::Result<Config>, environment: &Environment) -> Vec<Finding> {
    let mut findings: Vec<_> = allrail_settings::unknown_variables(environment)
        .map(|name| Warning(format!("{name} is not a setting"), "check its spelling".into()))
        .collect();
    if let Err(error) = config {
        findings.push(Fault(error.to_string(), "correct or unset it".into()));
    } else if findings.is_empty() {
        findings.push(Pass("all are understood".into()));
    }
    findings
}
