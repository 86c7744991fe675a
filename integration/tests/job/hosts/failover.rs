//! Rails that are cut, silenced and restored under checked traffic.

use super::{Churn, connected, environment};
use crate::puppets::{ENDLESS_REDUCE, all_do, all_say, ask_all, tell_all};
use allrail_integration::{Fault, Lab, TEST_TIMEOUT};
use std::time::{Duration, Instant};

const FAULTS: [Fault; 4] = [Fault::Down, Fault::Unplugged, Fault::Silenced, Fault::Reset];

/// `SEED=n` picks other faults and times. Faults overlap, so a host sometimes has no rail at all.
#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn two_hundred_faults_cause_no_error_and_no_wrong_element() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let lab = Lab::new("faults", 3);
    let mut rng = fastrand::Rng::with_seed(seed);
    lab.network("a", 0..3, "10.0.0.#/24");
    lab.network("b", 0..3, "fd00::#/64");
    let mut ranks = connected(&lab, &environment(3, "10.0.0.1"), &[0, 1, 2]);
    let churn = Churn::start(&mut ranks);
    let mut broken = Vec::new();
    let mut faults = 0;
    while faults < 200 || !broken.is_empty() {
        let host = rng.usize(..3);
        let rail = ["a", "b"][rng.usize(..2)];
        let is_free = broken.iter().all(|&(other, device, _)| (other, device) != (host, rail));
        if faults < 200 && is_free && broken.len() < rng.usize(1..=2) {
            // A coordinator that refuses on one rail and is silent on the other looks dead.
            let fault = FAULTS[rng.usize(..if rail == "a" { 3 } else { 4 })];
            lab.set(host, rail, fault, true);
            broken.push((host, rail, fault));
            faults += 1;
        } else if !broken.is_empty() {
            let (host, rail, fault) = broken.remove(0);
            lab.set(host, rail, fault, false);
        }
        let longest = [50, 50, 300, 1200][rng.usize(..4)];
        std::thread::sleep(Duration::from_millis(rng.u64(..longest)));
    }
    let calls = churn.stop(&ranks);
    let losses =
        ranks.iter().flat_map(|rank| rank.log()).filter(|line| line.contains("lost rail")).count();
    println!("{faults} faults, {losses} rails lost, {calls} checked calls");
    assert!(calls > 200 && losses > 50, "seed {seed}: the faults hardly met any traffic");
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_lost_rail_is_named_and_carries_bytes_again_once_it_is_back() {
    let lab = Lab::new("rejoin", 2);
    lab.network("a", 0..2, "fd00:a::#/64");
    lab.network("b", 0..2, "fd00:b::#/64");
    let mut ranks = connected(&lab, &environment(2, "fd00:a::1"), &[0, 1]);
    for fault in FAULTS {
        let churn = Churn::start(&mut ranks);
        lab.set(1, "b", fault, true);
        ranks[0].logged("rank 0 lost rail tcp:b to rank 1");
        churn.stop(&ranks);
        all_do(&mut ranks, "reduce 500000 4");
        lab.set(1, "b", fault, false);
        let next = ranks[0].logged("rail tcp:b");
        assert!(next.ends_with("rank 0 has rail tcp:b to rank 1 back"), "{fault:?}: {next}");
        // A link whose first measurement was slow is left idle ten times as long before it is
        // measured again.
        let before = lab.sent(0, "b");
        let start = Instant::now();
        while lab.sent(0, "b") - before < 4 << 20 {
            assert!(start.elapsed() < TEST_TIMEOUT, "{fault:?}: the rail stays idle");
            all_do(&mut ranks, "reduce 1000000 1");
        }
    }
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_rail_that_passes_only_short_packets_is_named_once_and_alone_is_an_error() {
    let lab = Lab::new("mtu", 2);
    for (rail, subnet) in [("a", 0), ("b", 1)] {
        lab.network(rail, 0..2, &format!("10.0.{subnet}.#/24"));
    }
    for host in 0..2 {
        lab.on(host, "nft add chain inet lab short { type filter hook input priority 0 ; }");
        lab.on(host, "nft add rule inet lab short iifname b meta length > 1000 drop");
    }
    let environment = environment(2, "10.0.0.1").set("ALLRAIL_HEARTBEAT_TIMEOUT", "4s");
    let mut ranks = connected(&lab, &environment, &[0, 1]);
    let churn = Churn::start(&mut ranks);
    std::thread::sleep(Duration::from_secs(8));
    churn.stop(&ranks);
    let losses = ranks[0].log().iter().filter(|line| line.contains("lost rail tcp:b")).count();
    assert!((1..=4).contains(&losses), "{losses} losses");
    drop(ranks);
    let mut ranks = connected(&lab, &environment.set("ALLRAIL_RAILS", "b"), &[0, 1]);
    let errors = ask_all(&mut ranks, "reduce 100000 1", "RankLost");
    assert!(errors[0].contains("has had no path to it"));
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_lone_rail_reconnects_and_one_that_stays_dead_is_an_error() {
    let lab = Lab::new("lone", 2);
    lab.network("m", 0..2, "10.0.0.#/24");
    lab.network("a", 0..2, "10.0.1.#/24");
    let environment =
        environment(2, "10.0.0.1").set("ALLRAIL_RAILS", "a").set("ALLRAIL_HEARTBEAT_TIMEOUT", "5s");
    // By default, the only link to a peer may be silent for 10 s before it is reported.
    let environment = environment.set("ALLRAIL_LINK_TIMEOUT", "700ms");
    let mut ranks = connected(&lab, &environment, &[0, 1]);
    let churn = Churn::start(&mut ranks);
    lab.set(1, "a", Fault::Silenced, true);
    ranks[1].logged("rank 1 lost rail tcp:a to rank 0");
    lab.set(1, "a", Fault::Silenced, false);
    ranks[1].logged("rank 1 has rail tcp:a to rank 0 back");
    churn.stop(&ranks);
    lab.set(1, "a", Fault::Unplugged, true);
    tell_all(&mut ranks, "barrier");
    assert!(
        all_say(&ranks, "RankLost").iter().all(|error| error.contains("has had no path to it for"))
    );
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_host_that_is_cut_off_is_an_error_on_both_sides() {
    let lab = Lab::joined("cut", 2, "192.0.2.#/24");
    let mut ranks = connected(
        &lab,
        &environment(3, "192.0.2.1").set("ALLRAIL_HEARTBEAT_TIMEOUT", "2s"),
        &[0, 0, 1],
    );
    tell_all(&mut ranks, ENDLESS_REDUCE);
    lab.set(1, "a", Fault::Down, true);
    all_say(&ranks, "RankLost [2]");
}
