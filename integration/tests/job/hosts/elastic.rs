//! Elastic jobs across hosts.

use super::shapes::{RING, cabled};
use crate::elastic::{EXAMPLE, ElasticJob};
use crate::puppets::ALLRAIL;
use allrail_integration::{Fault, Lab, Process};
use rustix::process::Signal;

/// Starts a coordinator on host 0, for a job with a heartbeat timeout of 4 s.
pub fn elastic_job(lab: &Lab, address: &str, most: u32) -> ElasticJob {
    let mut elastic_job = ElasticJob::at(address, lab.command(0, ALLRAIL), 1, most);
    elastic_job.variables.push(("ALLRAIL_HEARTBEAT_TIMEOUT", "4s".into()));
    elastic_job
}

pub fn member(lab: &Lab, elastic_job: &ElasticJob, host: usize) -> Process {
    elastic_job.start(&mut lab.command(host, EXAMPLE), &format!("on-{host}"))
}

/// Starts a coordinator on host 0 and a member on each of hosts 1 to 3, with default timeouts.
/// Waits until all three members take steps.
pub fn three_members(lab: &Lab) -> (ElasticJob, [Process; 3]) {
    let mut elastic_job = ElasticJob::at("10.0.0.1:29600", lab.command(0, ALLRAIL), 1, 3);
    let members = [1, 2, 3].map(|host| member(lab, &elastic_job, host));
    elastic_job.await_size(&members, 3);
    (elastic_job, members)
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn of_two_parts_that_are_both_large_enough_only_the_coordinators_commits() {
    let lab = Lab::joined("parts", 3, "10.0.0.#/24");
    let mut elastic_job = elastic_job(&lab, "10.0.0.1:29600", 3);
    let mut members = [0, 1, 2].map(|host| member(&lab, &elastic_job, host));
    elastic_job.await_size(&members, 3);
    lab.set(2, "a", Fault::Silenced, true);
    elastic_job.await_size(&members[..2], 2);
    lab.set(2, "a", Fault::Silenced, false);
    let (succeeded, log) = elastic_job.finish(&mut members[2]);
    assert!(!succeeded && log.contains("the job has gone on without it"), "{log}");
    members[2] = member(&lab, &elastic_job, 2);
    elastic_job.await_size(&members, 3);
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_ring_loses_a_relay_and_a_member_with_dead_cables_takes_nobody_along() {
    let lab = cabled("regroup", &RING, false);
    let mut elastic_job = elastic_job(&lab, "10.0.9.1:29600", 4);
    elastic_job.variables.push(("ALLRAIL_RAILS", "^m".into()));
    let mut members = Vec::new();
    // Start in the order of the cables, since a process with no path to any member is refused.
    for host in [0, 2, 1, 3] {
        members.push(member(&lab, &elastic_job, host));
        elastic_job.await_size(&members, members.len());
    }
    members[1].signal(Signal::KILL);
    elastic_job.finish(&mut members.remove(1));
    elastic_job.await_size(&members, 3);
    members.push(member(&lab, &elastic_job, 2));
    elastic_job.await_size(&members, 4);

    ["c0", "c3"].into_iter().for_each(|cable| lab.set(0, cable, Fault::Silenced, true));
    elastic_job.await_size(&members[1..], 3);
    assert!(!elastic_job.finish(&mut members[0]).0);
    let (succeeded, log) = elastic_job.finish(&mut member(&lab, &elastic_job, 0));
    assert!(!succeeded && log.contains("no rail or relay joins them"), "{log}");
    elastic_job.await_size(&members[1..], 3);
}
