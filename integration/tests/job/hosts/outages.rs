//! Networks that are out for a while, and who is blamed when one stays out.

use super::elastic::three_members;
use super::{Churn, connected, environment, started};
use crate::puppets::{ENDLESS_REDUCE, all_do, all_say, ask_all, tell_all};
use allrail_integration::{Lab, Port};
use std::time::Duration;

fn lan() -> Port {
    Port::new(20.0, 1)
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn the_only_link_is_out_for_20_seconds() {
    let lab = Lab::new("outage", 3);
    let switch = lab.switch("a", "10.0.0.#/24", lan());
    let mut ranks = connected(&lab, &environment(3, "10.0.0.1"), &[0, 1, 2]);
    let churn = Churn::start(&mut ranks);
    switch.cut_for(&[2], Duration::from_secs(20));
    churn.stop(&ranks);
    ranks[0].logged("rank 2 has sent no heartbeat for 10s");
    ranks[2].logged("rank 2 has heard no other host for 10s");
    all_do(&mut ranks, "close");
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn the_host_of_rank_0_knows_that_an_outage_is_its_own() {
    let lab = Lab::new("own", 3);
    let switch = lab.switch("a", "10.0.0.#/24", lan());
    let mut ranks = connected(&lab, &environment(3, "10.0.0.1"), &[0, 1, 2]);
    switch.cut_for(&[0], Duration::from_secs(13));
    assert!(ranks[0].logged("for 10s").contains("rank 0 has heard no other host"));
    all_do(&mut ranks, "everything 10");
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn start_up_waits_for_a_data_network_that_is_out() {
    let lab = Lab::new("late", 3);
    let switch = lab.switch("a", "10.0.0.#/24", lan());
    lab.network("m", 0..3, "10.0.9.#/24");
    let environment = environment(3, "10.0.9.1").set("ALLRAIL_RAILS", "a");
    switch.change(2, |port| port.cut = true);
    let mut ranks = started(&lab, &environment.set("ALLRAIL_STARTUP_TIMEOUT", "15s"), &[0, 1, 2]);
    let errors =
        ask_all(&mut ranks, "connect", "Mismatch [0, 2] ranks 0 and 2 are on different hosts");
    assert!(errors[0].ends_with("(ALLRAIL_STARTUP_TIMEOUT)"), "{errors:?}");
    drop(ranks);

    let mut ranks = started(&lab, &environment, &[0, 1, 2]);
    tell_all(&mut ranks, "connect");
    switch.cut_for(&[2], Duration::from_secs(15));
    all_say(&ranks, "ok");
    ranks[0].logged("rails: tcp:a (3 links)");
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn a_pair_that_misses_its_first_probe_is_not_left_to_a_relay() {
    let lab = Lab::new("gap", 3);
    let _switch = lab.switch("a", "10.0.0.#/24", lan());
    lab.on(2, "nft add chain inet lab in { type filter hook input priority 0 ; }");
    lab.on(2, "nft add rule inet lab in ip saddr 10.0.0.2 drop");
    let mut ranks = started(&lab, &environment(3, "10.0.0.1"), &[0, 1, 2]);
    tell_all(&mut ranks, "connect");
    ranks[0].logged("agree: ");
    std::thread::sleep(Duration::from_secs(4));
    lab.on(2, "nft flush chain inet lab in");
    all_say(&ranks, "ok");
    ranks[0].logged("rails: tcp:a (3 links)");
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn a_rail_that_returns_after_seconds_carries_data_at_once() {
    let lab = Lab::new("returns", 2);
    let [_a, b] = [("a", "10.0.0.#/24"), ("b", "10.0.1.#/24")]
        .map(|(name, address)| lab.switch(name, address, lan()));
    let mut ranks = connected(&lab, &environment(2, "10.0.0.1"), &[0, 1]);
    for seconds in [5, 6, 8] {
        let churn = Churn::start(&mut ranks);
        b.cut_for(&[1], Duration::from_secs(seconds));
        ranks[0].logged("rank 0 has rail tcp:b to rank 1 back");
        churn.stop(&ranks);
        // One rail alone would take 3 s for these.
        let before = ["a", "b"].map(|rail| lab.sent(0, rail));
        all_do(&mut ranks, "reduce 1000000 2");
        let [on_a, on_b] = [lab.sent(0, "a") - before[0], lab.sent(0, "b") - before[1]];
        assert!(3 * on_b > on_a, "after {seconds} s: {on_a} bytes on a, and {on_b} on b");
    }
}

/// Cuts the ports of `hosts` for 16 s, and checks that no member is lost. The coordinator is alone
/// on host 0.
fn an_elastic_job_keeps_its_members(test: &str, hosts: &[usize]) {
    let lab = Lab::new(test, 4);
    let switch = lab.switch("a", "10.0.0.#/24", Port::new(20.0, 10));
    let (mut elastic_job, members) = three_members(&lab);
    switch.cut_for(hosts, Duration::from_secs(16));
    // Wait for longer than the heartbeat timeout, so that a late verdict would show too.
    std::thread::sleep(Duration::from_secs(11));
    elastic_job.await_size(&members, 3);
    let log = elastic_job.coordinator.log();
    assert!(log.iter().all(|line| !line.contains("is lost")), "{log:#?}");
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn an_elastic_job_waits_for_a_coordinator_that_is_cut_off() {
    an_elastic_job_keeps_its_members("deaf", &[0]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn an_elastic_job_waits_for_its_switch() {
    an_elastic_job_keeps_its_members("switch", &[0, 1, 2, 3]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn every_rank_blames_the_one_whose_link_flaps() {
    let lab = Lab::new("flaps", 3);
    let switch = lab.switch("a", "10.0.0.#/24", lan());
    let environment = environment(3, "10.0.0.1").set("ALLRAIL_HEARTBEAT_TIMEOUT", "2s");
    // The link returns just as the ranks time out, so that their conflicting verdicts reach each
    // other.
    for (victim, outage_ms) in [(2, 2000), (2, 2300), (2, 3000), (0, 2000), (0, 3000)] {
        let mut ranks = connected(&lab, &environment, &[0, 1, 2]);
        tell_all(&mut ranks, ENDLESS_REDUCE);
        switch.cut_for(&[victim], Duration::from_millis(outage_ms));
        std::thread::sleep(Duration::from_millis(200));
        switch.cut_for(&[victim], Duration::from_secs(3));
        all_say(&ranks, &format!("RankLost [{victim}]"));
    }
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn every_rank_blames_the_one_whose_address_has_changed() {
    let lab = Lab::new("moved", 3);
    let _switch = lab.switch("a", "10.0.0.#/24", lan());
    // The coordinator still hears every rank on this network, so only the data links show the
    // fault.
    lab.network("m", 0..3, "10.0.9.#/24");
    let environment = environment(3, "10.0.9.1").set("ALLRAIL_RAILS", "a");
    for victim in [2, 0] {
        let mut ranks =
            connected(&lab, &environment.set("ALLRAIL_HEARTBEAT_TIMEOUT", "4s"), &[0, 1, 2]);
        tell_all(&mut ranks, ENDLESS_REDUCE);
        lab.on(victim, &format!("ip address del 10.0.0.{}/24 dev a", victim + 1));
        lab.on(victim, &format!("ip address add 10.0.0.{}/24 dev a", victim + 101));
        let errors = all_say(&ranks, &format!("RankLost [{victim}]"));
        assert!(errors[0].contains("ALLRAIL_HEARTBEAT_TIMEOUT"), "{errors:?}");
    }
}
