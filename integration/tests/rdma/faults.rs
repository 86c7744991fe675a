//! Rails that fail under checked traffic.

use crate::guest::{ENDS, connected, environment, number, packets, run};
use crate::puppets::{Churn, all_do, all_say, tell_all};
use allrail_integration::Process;

/// Makes calls until the count that `sent` gives has grown by `growth`.
#[track_caller]
fn until_used(ranks: &mut [Process], growth: u64, sent: impl Fn() -> u64) {
    let before = sent();
    let used = (0..50).any(|_| {
        all_do(ranks, "reduce 250000 1");
        sent() - before > growth
    });
    assert!(used, "the rail stays idle");
}

#[test]
fn traffic_moves_to_the_other_rail_then_to_tcp_and_back() {
    let mut ranks = connected(&environment(2, "network"), &ENDS[..2]);
    until_used(&mut ranks, 500, || packets()[0]);
    let churn = Churn::start(&mut ranks);
    run("tc qdisc add dev v0 root netem loss 100%");
    ranks[0].logged("rank 0 lost rail rdma:rxe0 to rank 1");
    churn.stop(&ranks);
    until_used(&mut ranks, 2000, || packets()[2]);

    let churn = Churn::start(&mut ranks);
    run("ip link set v2 down");
    ranks[0].logged("rank 0 lost rail rdma:rxe2 to rank 1");
    churn.stop(&ranks);
    until_used(&mut ranks, 2 << 20, || number("net/lo/statistics/tx_bytes"));

    run(
        "ip link set v2 up && ip neigh replace 192.0.2.6 dev v2 nud permanent lladdr $(cat /sys/class/net/v3/address)",
    );
    ranks[0].logged("rank 0 has rail rdma:rxe2 to rank 1 back");
    until_used(&mut ranks, 2000, || packets()[2]);
    run("tc qdisc del dev v0 root");
    ranks[0].logged("rank 0 has rail rdma:rxe0 to rank 1 back");
    until_used(&mut ranks, 500, || packets()[0]);
    all_do(&mut ranks, "close");
}

#[test]
fn a_rail_that_is_lost_while_it_writes_into_a_callers_buffer_changes_no_bit() {
    let mut ranks = connected(&environment(2, "rdma"), &ENDS[..2]);
    let before = packets()[1];
    tell_all(&mut ranks, "registered 2000000");
    while packets()[1] - before < 2000 {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    run("tc qdisc add dev v1 root netem loss 100%");
    all_say(&ranks, "ok");
    run("tc qdisc del dev v1 root");
    ranks[1].logged("rank 1 lost rail rdma:rxe1 to rank 0");
}

#[test]
fn a_fabric_that_pauses_for_two_seconds_loses_no_link() {
    let environment = environment(2, "rdma").set("ALLRAIL_LINK_TIMEOUT", "30s");
    let mut ranks = connected(&environment, &["rxe0", "rxe1"]);
    let churn = Churn::start(&mut ranks);
    run("tc qdisc add dev v0 root netem loss 100% && sleep 2 && tc qdisc del dev v0 root");
    churn.stop(&ranks);
    let log = Vec::from_iter(ranks.iter().flat_map(Process::log));
    assert!(!log.iter().any(|line| line.contains("lost rail")), "{log:?}");
}
