//! Rings and chains, whose management network carries only gRPC.

use super::{Churn, connected, environment, started};
use crate::puppets::{PUPPET, all_do, all_say, ask_all, tell_all};
use allrail_integration::{Fault, Lab};

pub const RING: [[usize; 2]; 4] = [[0, 2], [2, 1], [1, 3], [3, 0]];

/// Four hosts, with the management network `m` and the cables `c0`, `c1` and so on.
pub fn cabled(test: &str, cables: &[[usize; 2]], v6: bool) -> Lab {
    let lab = Lab::new(test, 4);
    let address = |subnet: usize| {
        if v6 { format!("fd00:{subnet}::#/64") } else { format!("10.0.{subnet}.#/24") }
    };
    lab.network("m", 0..4, &address(9));
    (0..)
        .zip(cables)
        .for_each(|(number, &ends)| lab.network(&format!("c{number}"), ends, &address(number)));
    lab
}

fn assert_only_control(lab: &Lab) {
    (0..4).for_each(|host| {
        assert!(lab.sent(host, "m") < 1 << 20, "data took the management network")
    });
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_ring_is_found_behind_a_firewall_and_goes_on_as_a_chain() {
    let lab = cabled("ring", &RING, false);
    lab.allow_only_ports("m", "29600,7000");
    let mut ranks = connected(
        &lab,
        &environment(4, "10.0.9.1").set("ALLRAIL_LISTEN", "control=:7000"),
        &[0, 1, 2, 3],
    );
    ranks[0].logged("in a ring");
    all_do(&mut ranks, "everything 3");
    all_do(&mut ranks, "everything 300000");
    let churn = Churn::start(&mut ranks);
    lab.set(2, "c1", Fault::Silenced, true);
    ranks[1].logged("rank 1 lost rail tcp:c1 to rank 2");
    churn.stop(&ranks);
    all_do(&mut ranks, "everything 300000");
    lab.set(2, "c1", Fault::Silenced, false);
    ranks[1].logged("rank 1 has rail tcp:c1 to rank 2 back");
    lab.set(0, "c3", Fault::Down, true);
    all_do(&mut ranks, "everything 300000");
    assert_only_control(&lab);
    all_do(&mut ranks, "close");
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_chain_on_ipv6_relays_while_its_relays_are_busy_or_have_left() {
    let lab = cabled("chain", &RING[..3], true);
    let mut ranks = connected(
        &lab,
        &environment(6, "fd00:9::1").set("ALLRAIL_RAILS", "^m"),
        &[0, 1, 2, 3, 3, 0],
    );
    ranks[0].logged("in a chain");
    all_do(&mut ranks, "everything 3");
    all_do(&mut ranks, "everything 200000");
    for leaves in [false, true] {
        // If the relays do not close, they are busy waiting for input.
        if leaves {
            tell_all(&mut ranks[1..3], "close");
        }
        ranks[3].tell("send 5000000 5");
        assert_eq!(
            (ranks[5].ask("receive 5000000 3"), ranks[3].line()),
            ("ok".into(), "ok".into())
        );
    }
    assert_only_control(&lab);
    [0, 3, 4, 5].into_iter().for_each(|rank| ranks[rank].tell("close"));
    all_say(&ranks, "ok");
    assert!(
        ranks[1].log().iter().all(|line| !line.contains("lost rail")),
        "a relay that has left minds its own links"
    );
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_relay_that_has_gone_for_good_is_the_one_to_be_named() {
    let lab = cabled("gone", &RING[..3], false);
    let environment = environment(4, "10.0.9.1")
        .set("ALLRAIL_RAILS", "^m")
        .set("ALLRAIL_HEARTBEAT_TIMEOUT", "4s");
    let mut ranks = connected(&lab, &environment.set("ALLRAIL_CLOSE_TIMEOUT", "2s"), &[0, 1, 2, 3]);
    assert_eq!(ranks[2].ask("close"), "ok");
    ranks[0].tell("send 1000000 1");
    assert!(ranks[1].ask("receive 1000000 0").starts_with("RankLeft [2]"));
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_declared_shape_must_be_there_and_be_the_same_on_all() {
    let lab = cabled("declared", &RING[..3], false);
    let environment = environment(4, "10.0.9.1").set("ALLRAIL_SHAPE", "Ring");
    let mut ranks = connected(&lab, &environment, &[0, 1, 2, 3]);
    ranks[0].logged("in a ring");
    all_do(&mut ranks, "everything 1000");
    drop(ranks);

    let mut ranks = started(&lab, &environment.set("ALLRAIL_RAILS", "c*"), &[0, 1, 2, 3]);
    let error = "Mismatch [0, 3] ALLRAIL_SHAPE is ring, but the hosts form a chain";
    ask_all(&mut ranks, "connect", error);
    drop(ranks);

    let mut ranks = started(&lab, &environment, &[0, 1, 2]);
    ranks.push(environment.set("ALLRAIL_SHAPE", "chain").start(&mut lab.command(3, PUPPET), 3));
    let error = "Mismatch [3] ALLRAIL_SHAPE must be the same on all ranks: rank 3 set chain";
    ask_all(&mut ranks, "connect", error);
}
