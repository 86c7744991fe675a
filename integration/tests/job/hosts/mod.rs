//! Jobs across hosts, which are network namespaces here. `just test-namespaces` runs them.

mod addresses;
mod control;
mod discovery;
mod elastic;
mod failover;
mod large;
mod outages;
mod port_check;
mod shapes;
mod slow;

use crate::puppets::{Churn, JobEnvironment, PUPPET, all_do};
use allrail_integration::{Lab, Process};

/// Connects a rank on each of `hosts`.
#[track_caller]
fn connected(lab: &Lab, environment: &JobEnvironment, hosts: &[usize]) -> Vec<Process> {
    let mut ranks = started(lab, environment, hosts);
    all_do(&mut ranks, "connect");
    ranks
}

fn started(lab: &Lab, environment: &JobEnvironment, hosts: &[usize]) -> Vec<Process> {
    let start = |(rank, &host)| environment.start(&mut lab.command(host, PUPPET), rank);
    hosts.iter().enumerate().map(start).collect()
}

/// A job's environment, with the coordinator in rank 0 and the default heartbeat timeout.
fn environment(size: usize, coordinator: &str) -> JobEnvironment {
    JobEnvironment::by_default(size).set("ALLRAIL_COORDINATOR", coordinator)
}
