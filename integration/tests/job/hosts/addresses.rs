//! Reaching the coordinator and the ranks: names with several or stale addresses, and published ports.

use super::environment;
use crate::puppets::{JobEnvironment, PUPPET, all_do, all_say, tell_all};
use allrail_integration::{Lab, Process};
use std::path::Path;

/// Starts a rank on the host with the same number, with the file `table` as its `/etc/hosts`.
fn with_names(lab: &Lab, environment: &JobEnvironment, rank: usize, table: &Path) -> Process {
    // `ip netns exec` gives the mount a namespace of its own.
    let script = r#"mount --bind "$1" /etc/hosts && exec "$0""#;
    environment.start(lab.command(rank, "sh").args(["-c", script, PUPPET]).arg(table), rank)
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_worker_finds_the_one_address_of_the_head_that_it_can_reach() {
    for (address, head) in [("192.0.2.#/24", "192.0.2.1"), ("fd00::#/64", "fd00::1")] {
        for has_route in [false, true] {
            let lab = Lab::new("names", 2);
            let table = tempfile::NamedTempFile::new().unwrap();
            lab.network("a", 0..2, address);
            lab.network("private", [0], "10.0.0.1/24");
            if has_route {
                lab.network("nowhere", [1], "10.0.0.2/24");
            }
            std::fs::write(&table, format!("10.0.0.1 head\n{head} head\n")).unwrap();
            let mut ranks =
                [0, 1].map(|rank| with_names(&lab, &environment(2, "head"), rank, table.path()));
            all_do(&mut ranks, "connect");
            all_do(&mut ranks, "everything 1000");
            all_do(&mut ranks, "close");
        }
    }
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn a_name_that_is_corrected_during_start_up_is_followed() {
    // No host has the first address. The host with the second refuses connections.
    for stale in ["192.0.2.9", "192.0.2.3"] {
        let lab = Lab::new("stale", 3);
        let table = tempfile::NamedTempFile::new().unwrap();
        lab.network("a", 0..3, "192.0.2.#/24");
        std::fs::write(&table, format!("{stale} head\n")).unwrap();
        let mut ranks =
            [0, 1].map(|rank| with_names(&lab, &environment(2, "head"), rank, table.path()));
        tell_all(&mut ranks, "connect");
        ranks.iter().for_each(|rank| drop(rank.logged("waiting for the coordinator at head")));
        std::fs::write(&table, "192.0.2.1 head\n").unwrap();
        all_say(&ranks, "ok");
        all_do(&mut ranks, "everything 1000");
    }
}

#[test]
#[ignore = "needs root: run `just test-namespaces`"]
fn containers_that_are_all_behind_published_ports_reach_each_other() {
    // The containers are first on two machines, and then on one.
    for published in [["192.0.2.1", "192.0.2.2"], ["192.0.2.1"; 2]] {
        let lab = Lab::new("published", 3);
        lab.inside(2, || std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap());
        lab.on(2, "nft add chain inet lab in { type nat hook prerouting priority -100 ; }");
        lab.on(2, "nft add chain inet lab out { type nat hook postrouting priority 100 ; }");
        lab.on(2, "nft add rule inet lab out masquerade");
        lab.on(
            2,
            "nft add chain inet lab wall { type filter hook forward priority 0 ; policy drop ; }",
        );
        lab.on(2, "nft add rule inet lab wall ct status dnat accept");
        let publish = |host: usize, outside, inside| {
            let ip = published[host];
            let own = host + 1;
            lab.on(2, &format!("nft add rule inet lab in ip daddr {ip} tcp dport {outside} dnat ip to 172.17.{host}.{own}:{inside}"));
        };
        publish(0, 29_600, 29_600);
        let mut ranks = [0, 1].map(|host| {
            lab.network(["a", "b"][host], [host, 2], &format!("172.17.{host}.#/24"));
            lab.on(host, &format!("ip route add default via 172.17.{host}.3"));
            let port = 9000 + 10 * host;
            (0..2).for_each(|step| publish(host, port + step, 7000 + step));
            let advertised = format!("{}:{port}", published[host]);
            let environment = environment(2, published[0]).set("ALLRAIL_LISTEN", ":7000");
            environment
                .set("ALLRAIL_ADVERTISE", advertised)
                .start(&mut lab.command(host, PUPPET), host)
        });
        all_do(&mut ranks, "connect");
        all_do(&mut ranks, "everything 100000");
        all_do(&mut ranks, "close");
    }
}
