//! gRPC connections that lose their route to the coordinator and to the peers.

use super::{connected, environment};
use crate::puppets::{PUPPET, all_do};
use allrail_integration::{Fault, Lab, Process};
use std::time::Duration;

const HEARTBEAT: (&str, &str) = ("ALLRAIL_HEARTBEAT_TIMEOUT", "8s");

/// Checks that the job still works after a fault of `device` on `host` has outlasted the heartbeat
/// timeout.
#[track_caller]
fn survive(lab: &Lab, mut ranks: Vec<Process>, (host, device): (usize, &str), fault: Fault) {
    all_do(&mut ranks, "everything 10");
    lab.set(host, device, fault, true);
    // Wait for longer than the heartbeat timeout.
    std::thread::sleep(Duration::from_secs(9));
    all_do(&mut ranks, "everything 100000");
    all_do(&mut ranks, "close");
    lab.set(host, device, fault, false);
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn it_moves_to_another_rail_from_one_that_is_silent_or_resets() {
    let lab = Lab::new("control", 3);
    lab.network("a", 0..3, "10.0.0.#/24");
    lab.network("b", 0..3, "10.0.1.#/24");
    for (host, fault) in [(0, Fault::Silenced), (0, Fault::Reset), (1, Fault::Reset)] {
        let ranks =
            connected(&lab, &environment(3, "10.0.0.1").set(HEARTBEAT.0, HEARTBEAT.1), &[0, 1, 2]);
        survive(&lab, ranks, (host, "a"), fault);
    }
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn it_goes_through_another_rank_when_a_triangle_with_no_switch_loses_a_cable() {
    let lab = Lab::new("triangle", 3);
    for (cable, ends) in [[1, 2], [0, 1], [0, 2]].into_iter().enumerate() {
        lab.network(&format!("c{cable}"), ends, &format!("10.0.{cable}.#/24"));
    }
    let start = |rank: usize| {
        let environment =
            environment(3, &format!("10.0.{}.1", rank.max(1))).set(HEARTBEAT.0, HEARTBEAT.1);
        environment.start(&mut lab.command(rank, PUPPET), rank)
    };
    let mut ranks = Vec::from([0, 1, 2].map(start));
    all_do(&mut ranks, "connect");
    survive(&lab, ranks, (1, "c1"), Fault::Silenced);
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn it_follows_the_cables_of_a_ring_when_a_host_loses_the_management_network() {
    let lab = super::shapes::cabled("unmanaged", &super::shapes::RING, false);
    let environment =
        environment(4, "10.0.9.1").set("ALLRAIL_RAILS", "^m").set(HEARTBEAT.0, HEARTBEAT.1);
    survive(&lab, connected(&lab, &environment, &[0, 1, 2, 3]), (1, "m"), Fault::Unplugged);
}
