//! Jobs with so many hosts that start-up tries only a sample of the cables.

use super::elastic::{elastic_job, member};
use super::{connected, environment};
use crate::puppets::{all_do, ask_all};
use allrail_integration::{Fault, Lab};
use rustix::process::Signal;

const HOSTS: usize = 34;

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_fabric_is_sampled_and_a_pair_that_was_left_out_is_relayed() {
    let lab = Lab::joined("fabric", HOSTS, "10.0.0.#/24");
    // No sample has this pair, since 5 and 29 are no powers of two.
    lab.on(3, "ip route add blackhole 10.0.0.9/32");
    let mut ranks = connected(&lab, &environment(HOSTS, "10.0.0.1"), &Vec::from_iter(0..HOSTS));
    ranks[0].logged("in a mesh");
    all_do(&mut ranks, "all-to-all 10");
    ask_all(&mut ranks, "named step", "ok");
    all_do(&mut ranks, "close");
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_host_with_a_dead_port_still_joins_the_fabric() {
    let lab = Lab::joined("uneven", HOSTS, "10.0.0.#/24");
    lab.network("b", 0..HOSTS, "10.0.1.#/24");
    lab.set(7, "b", Fault::Down, true);
    let mut ranks = connected(&lab, &environment(HOSTS, "10.0.0.1"), &Vec::from_iter(0..HOSTS));
    ranks[0].logged("tcp:b (");
    all_do(&mut ranks, "reduce 100000 1");
    all_do(&mut ranks, "close");
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn an_elastic_job_on_a_fabric_does_not_try_a_silent_cable_in_every_epoch() {
    let lab = Lab::joined("remembers", HOSTS, "10.0.0.#/24");
    lab.network("b", 0..HOSTS, "10.0.1.#/24");
    lab.set(7, "b", Fault::Silenced, true);
    lab.on(7, "nft add table inet probes");
    lab.on(7, "nft add chain inet probes out { type filter hook output priority 0 ; }");
    lab.on(7, "nft add rule inet probes out oifname b tcp flags syn counter");
    let probes = || lab.on(7, "nft list chain inet probes out");
    let none = probes();
    let mut job = elastic_job(&lab, "10.0.0.1:29600", HOSTS as u32);
    job.variables.push(("ALLRAIL_HEARTBEAT_TIMEOUT", "60s".into()));
    let mut members = Vec::from_iter((0..HOSTS).map(|host| member(&lab, &job, host)));
    job.await_size(&members, HOSTS);
    let before = probes();
    assert_ne!(before, none);
    members.pop().unwrap().signal(Signal::KILL);
    job.await_size(&members, HOSTS - 1);
    assert_eq!(probes(), before);
}
