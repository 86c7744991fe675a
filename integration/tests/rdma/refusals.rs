//! Hosts on which RDMA is unavailable.

use crate::guest::{after, environment, host, run};
use crate::puppets::{PUPPET, all_do, ask_all, tell_all};
use std::process::Command;

fn with_memory_limit(bytes: usize) -> Command {
    let mut command = Command::new("prlimit");
    command.args([&format!("--memlock={bytes}"), "setpriv", "--bounding-set=-ipc_lock", PUPPET]);
    command
}

#[test]
fn a_request_fails_with_the_cause_and_otherwise_tcp_stands_in_with_one_warning() {
    let hosts: [(fn() -> Command, _); 5] = [
        (|| with_memory_limit(0), "the limit on locked memory is 0 KiB"),
        (|| after("mount -t tmpfs none /sys/class/infiniband"), "the host has no RDMA device"),
        (
            || after("mount -t tmpfs none /dev/infiniband"),
            "check its providers and /dev/infiniband",
        ),
        (|| after("mount --bind /dev/null /usr/lib/*/libibverbs.so.1"), "install rdma-core"),
        (|| with_memory_limit(65536), "the limit on locked memory is 64 KiB, but RDMA needs "),
    ];
    for (puppet, cause) in hosts {
        let error = environment(1, "rdma").start(&mut puppet(), 0).ask("connect");
        assert!(
            error.starts_with("System [0] rank 0 cannot use RDMA: ") && error.contains(cause),
            "{error}"
        );
        let environment = environment(2, "network");
        let mut ranks = [0, 1].map(|rank| environment.start(&mut puppet(), rank));
        all_do(&mut ranks, "connect");
        all_do(&mut ranks, "reduce 1000 2");
        all_do(&mut ranks, "close");
        let log = ranks[0].finish().2 + &ranks[1].finish().2;
        let once = log.matches("TCP stands in for RDMA on ranks 0 and 1").count() == 1;
        assert!(once && log.contains(cause) && log.contains("rails: tcp:lo"), "{log}");
    }
}

#[test]
fn one_rail_fits_the_usual_limit_and_a_buffer_past_it_is_refused_with_the_remedy() {
    let environment = environment(2, "rdma");
    let start = |rank| {
        environment
            .set("ALLRAIL_RAILS", format!("rxe{rank}"))
            .start(&mut with_memory_limit(8 << 20), rank)
    };
    let mut ranks = [0, 1].map(start);
    all_do(&mut ranks, "connect");
    let errors = ask_all(
        &mut ranks,
        "registered 2000000",
        "System [] cannot register 8000000 bytes: the limit on locked memory is 8192 KiB",
    );
    assert!(errors[0].contains("raise `ulimit -l`"), "{errors:?}");
    all_do(&mut ranks, "reduce 100000 2");
}

#[test]
fn a_cable_that_passes_no_rdma_is_named_with_the_cause() {
    let environment = environment(2, "rdma").set("ALLRAIL_COORDINATOR", "192.0.2.1:29600");
    let environment = environment.set("ALLRAIL_STARTUP_TIMEOUT", "20s");
    run("tc qdisc add dev v0 root netem loss 100%");
    let start = |rank: usize| {
        environment.set("ALLRAIL_RAILS", format!("rxe{rank}")).start(&mut host(rank), rank)
    };
    let mut ranks = [0, 1].map(start);
    tell_all(&mut ranks, "connect");
    let error = ranks[1].line();
    run("tc qdisc del dev v0 root");
    assert!(
        error.contains("RDMA does not work between ranks 0 and 1: from rdma:rxe0 to 192.0.2.2"),
        "{error}"
    );
}

#[test]
fn a_port_that_does_not_fit_the_limit_is_left_out_with_a_warning() {
    let mut rank = environment(1, "rdma")
        .set("ALLRAIL_RAILS", "rxe0,rxe2")
        .start(&mut with_memory_limit(8 << 20), 0);
    assert_eq!(rank.ask("connect"), "ok");
    rank.logged("rank 0 leaves RDMA ports out: rxe2: the limit on locked memory is 8192 KiB");
}

#[test]
fn a_container_gets_its_own_port_behind_sixteen_that_it_cannot_open() {
    run("for i in $(seq 8); do ip link add a$i type veth peer name b$i; for end in a b; do
        ip link set $end$i up && rdma link add ${end}vf$i type rxe netdev $end$i; done; done");
    let only_rxe0 = "mkdir -p /tmp/own && cp -a /dev/infiniband/uverbs0 /tmp/own && mount --bind /tmp/own /dev/infiniband";
    let mut rank = environment(1, "rdma").start(&mut after(only_rxe0), 0);
    let answer = rank.ask("connect");
    run(
        "for i in $(seq 8); do rdma link delete avf$i; rdma link delete bvf$i; ip link delete a$i; done",
    );
    assert_eq!(answer, "ok");
}
