//! Which rails are discovered, and that data leaves through the device of its rail.

use super::{connected, environment, started};
use crate::puppets::{ENDLESS_REDUCE, PUPPET, all_do, all_say, ask_all, tell_all};
use allrail_integration::Lab;
use rustix::process::Signal;

const MEGABYTE: u64 = 1 << 20;

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn ranks_share_memory_within_a_host_and_use_tcp_across() {
    for (test, address, coordinator) in
        [("v4", "192.0.2.#/24", "192.0.2.1"), ("v6", "fd00::#/64", "fd00::1")]
    {
        let lab = Lab::joined(test, 2, address);
        let start = |rank: usize| {
            let script = r#"mount -t tmpfs -o ro none /dev/shm && exec "$0""#;
            environment(4, coordinator)
                .start(lab.command(rank / 2, "sh").args(["-c", script, PUPPET]), rank)
        };
        let mut ranks: Vec<_> = (0..4).map(start).collect();
        all_do(&mut ranks, "connect");
        ranks[0].logged("discover: 2 hosts");
        ranks[0].logged("rails: shm (2 links), tcp:a (");
        all_do(&mut ranks, "everything 100000");
        tell_all(&mut ranks, ENDLESS_REDUCE);
        ranks.pop().unwrap().signal(Signal::KILL);
        all_say(&ranks, "RankLost [3]");
    }
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn addresses_that_lead_elsewhere_or_nowhere_do_no_harm() {
    let lab = Lab::joined("docker", 3, "192.0.2.#/24");
    for host in 0..3 {
        lab.network(&format!("docker{host}"), [host], "172.17.0.1/16");
        lab.network(&format!("own{host}"), [host], "10.88.0.#/24");
    }
    let mut ranks = connected(&lab, &environment(3, "192.0.2.1"), &[0, 1, 2]);
    assert!(ranks[0].logged("rails: ").ends_with("rails: tcp:a (3 links)"));
    all_do(&mut ranks, "everything 1000");
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn two_devices_in_one_subnet_each_carry_their_own_bytes() {
    for switched in [false, true] {
        let lab = Lab::joined("twins", 2, "192.0.2.#/24");
        match switched {
            true => (0..2).for_each(|host| lab.plug(host, "b", "a", "192.0.2.1#/24")),
            false => lab.network("b", 0..2, "192.0.2.1#/24"),
        }
        let mut ranks = connected(&lab, &environment(2, "192.0.2.1"), &[0, 1]);
        ranks[0].logged("rails: tcp:a (1 link), tcp:b (1 link)");
        for (rail, other) in [("b", "a"), ("a", "b")] {
            let count = |device| [0, 1].map(|host| lab.sent(host, device));
            let before = (count(rail), count(other));
            all_do(&mut ranks, &format!("pin {rail} {MEGABYTE}"));
            for host in 0..2 {
                assert!(count(rail)[host] - before.0[host] > 4 * MEGABYTE, "{switched} {rail}");
                assert!(count(other)[host] - before.1[host] < MEGABYTE, "{switched} {rail}");
            }
        }
    }
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn settings_choose_rails_and_connections() {
    let lab = Lab::new("settings", 2);
    for (number, name) in ["a", "b", "c"].into_iter().enumerate() {
        lab.network(name, 0..2, &format!("10.0.{number}.#/24"));
    }
    for (rails, connections, expected) in [
        ("", "", "tcp:a (1 link), tcp:b (1 link), tcp:c (1 link)"),
        ("^A", "b=3", "tcp:b (3 links), tcp:c (1 link)"),
        ("10.0.2.0/24", "2", "tcp:c (2 links)"),
    ] {
        let environment = environment(2, "10.0.0.1")
            .set("ALLRAIL_RAILS", rails)
            .set("ALLRAIL_CONNECTIONS", connections);
        let mut ranks = connected(&lab, &environment, &[0, 1]);
        assert!(ranks[0].logged("rails: ").ends_with(&format!("rails: {expected}")));
        all_do(&mut ranks, "reduce 1000000 2");
    }
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_host_behind_a_router_is_reached_at_what_it_advertises() {
    let lab = Lab::new("nat", 3);
    lab.network("a", [0, 2], "10.0.0.#/24");
    lab.network("b", [1, 2], "10.0.1.#/24");
    lab.on(0, "ip route add 192.0.2.0/24 via 10.0.0.3");
    lab.on(1, "ip route add default via 10.0.1.3");
    lab.inside(2, || std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap());
    lab.on(2, "nft add chain inet lab in { type nat hook prerouting priority -100 ; }");
    lab.on(2, "nft add chain inet lab out { type nat hook postrouting priority 100 ; }");
    lab.on(2, "nft add rule inet lab out oifname a masquerade");
    for (outside, inside) in [(9000, 7000), (9001, 7001)] {
        lab.on(2, &format!("nft add rule inet lab in ip daddr 192.0.2.9 tcp dport {outside} dnat ip to 10.0.1.2:{inside}"));
    }
    let environment = environment(2, "10.0.0.1");
    let hidden =
        environment.set("ALLRAIL_LISTEN", ":7000").set("ALLRAIL_ADVERTISE", "192.0.2.9:9000");
    let mut ranks = [
        environment.start(&mut lab.command(0, PUPPET), 0),
        hidden.start(&mut lab.command(1, PUPPET), 1),
    ];
    all_do(&mut ranks, "connect");
    all_do(&mut ranks, "everything 100000");
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn nothing_listens_beyond_loopback_without_a_token_unless_allowed() {
    let lab = Lab::joined("token", 2, "192.0.2.#/24");
    let environment = environment(2, "192.0.2.1").set("ALLRAIL_TOKEN", "");
    let mut ranks = started(&lab, &environment, &[0, 1]);
    ask_all(&mut ranks, "connect", "Invalid [] will not listen on 0.0.0.0 without a token");
    all_do(&mut connected(&lab, &environment.set("ALLRAIL_INSECURE", "yes"), &[0, 1]), "barrier");
}

#[cfg(not(feature = "rdma"))]
#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_build_without_rdma_says_once_that_the_hosts_have_it() {
    let lab = Lab::joined("plain", 2, "10.0.0.#/24");
    // `ip netns exec` gives the mount a namespace of its own.
    let host = "mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/card/ports/1/gids \
        && cd /sys/class/infiniband/card && echo '1: CA' > node_type && echo '4: ACTIVE' > ports/1/state \
        && echo fe80::1 > ports/1/gids/0 && exec \"$0\"";
    let start = |rank| {
        environment(2, "10.0.0.1").start(lab.command(rank, "sh").args(["-c", host, PUPPET]), rank)
    };
    let mut ranks = [0, 1].map(start);
    all_do(&mut ranks, "connect");
    all_do(&mut ranks, "close");
    let log = ranks[0].finish().2 + &ranks[1].finish().2;
    assert_eq!(log.matches("the host has card, but this build has no RDMA").count(), 1, "{log}");
}
