//! Jobs across hosts, which are network namespaces here. `just test-namespaces` runs them.

mod addresses;
mod control;
mod discovery;
mod elastic;
mod failover;
mod outages;
mod shapes;
mod slow;

use crate::puppets::{Churn, PUPPET, Stage, all_do};
use allrail_integration::{Lab, Process};

/// Connects a rank on each of `hosts`.
#[track_caller]
fn connected(lab: &Lab, stage: &Stage, hosts: &[usize]) -> Vec<Process> {
    let mut ranks = started(lab, stage, hosts);
    all_do(&mut ranks, "connect");
    ranks
}

fn started(lab: &Lab, stage: &Stage, hosts: &[usize]) -> Vec<Process> {
    let start = |(rank, &host)| stage.start(&mut lab.command(host, PUPPET), rank);
    hosts.iter().enumerate().map(start).collect()
}

/// A job's environment, with the coordinator in rank 0 and the default heartbeat timeout.
fn stage(size: usize, coordinator: &str) -> Stage {
    Stage::by_default(size).set("ALLRAIL_COORDINATOR", coordinator)
}
