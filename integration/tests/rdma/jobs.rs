//! Whole jobs.

use crate::guest::{ENDS, connected, environment, host, number, packets, run};
use crate::puppets::{all_do, all_say, allrail, tell_all};
use allrail_integration::Process;
use rustix::process::Signal;
use socket2::{Domain, Protocol, Socket, Type};
use std::io::Read;

#[test]
fn every_collective_goes_over_both_rails() {
    for size in 2..=4 {
        let mut ranks = connected(&environment(size, "rdma"), &ENDS[..size]);
        let ready = ranks[0].logged("ranks ready");
        assert!(
            ready.contains("rdma:rxe0") && ready.contains("rdma:rxe2") && !ready.contains("tcp"),
            "{ready}"
        );
        let before = packets();
        all_do(&mut ranks, "everything 3");
        all_do(&mut ranks, "everything 70001");
        all_do(&mut ranks, "reduce 500000 2");
        // A packet holds 1 KiB, and the last calls alone send 4 MB from each rank.
        let sent: Vec<_> =
            packets().into_iter().zip(before).map(|(now, before)| now - before).collect();
        assert!(sent.iter().all(|&sent| sent > 500) && sent[0] + sent[2] > 3900, "{sent:?}");
        all_do(&mut ranks, "close");
    }
    let unready =
        |device| number(&format!("infiniband/rxe{device}/ports/1/hw_counters/send_rnr_err"));
    assert_eq!([0, 1, 2, 3].map(unready), [0; 4], "a receiver was caught unready");
}

#[test]
fn a_port_opens_several_queue_pairs_to_a_peer_only_if_rdma_is_named() {
    for (connections, links) in [("3", "(1 link)"), ("rdma=2,rdma:RXE0=3", "(3 links)")] {
        let environment = environment(2, "rdma").set("ALLRAIL_CONNECTIONS", connections);
        let mut ranks = connected(&environment, &["rxe0", "rxe1"]);
        let ready = ranks[0].logged("ranks ready");
        assert!(ready.ends_with(links), "{ready}");
        all_do(&mut ranks, "reduce 250000 2");
    }
}

#[test]
fn a_chain_of_three_relays() {
    let mut ranks = connected(&environment(3, "rdma"), &["rxe0", "rxe1,rxe2", "rxe3"]);
    all_do(&mut ranks, "everything 3");
    all_do(&mut ranks, "everything 70001");
    let before = packets()[2];
    ranks[0].tell("send 500000 2");
    assert_eq!([ranks[2].ask("receive 500000 0"), ranks[0].line()], ["ok", "ok"]);
    assert!(packets()[2] - before > 1900, "the middle rank did not pass it on");
    all_do(&mut ranks, "close");
}

#[test]
fn hosts_find_their_cables_past_holes_in_the_gid_table_and_prefer_them_to_tcp() {
    run(
        "for end in 2 3; do ip address add 198.51.100.$end/24 dev v$end; ip address add 203.0.113.$end/24 dev v$end; done",
    );
    run("for end in 2 3; do ip address del 198.51.100.$end/24 dev v$end; done");
    let environment = environment(2, "auto").set("ALLRAIL_COORDINATOR", "192.0.2.1:29600");
    let start = |rank: usize| {
        let rails = format!("v{rank},203.0.113.{}", rank + 2);
        environment.set("ALLRAIL_RAILS", rails).start(&mut host(rank), rank)
    };
    let mut ranks = [0, 1].map(start);
    all_do(&mut ranks, "connect");
    ranks[0].logged("discover: 2 hosts");
    let before = packets();
    let used = (0..20).any(|_| {
        all_do(&mut ranks, "reduce 250000 2");
        packets().into_iter().zip(before).all(|(now, before)| now - before > 1000)
    });
    run("for end in 2 3; do ip address del 203.0.113.$end/24 dev v$end; done");
    assert!(used, "{:?}", ranks[0].log());
}

#[test]
fn registered_buffers_are_not_copied_and_forks_do_no_harm() {
    let mut ranks = connected(&environment(2, "rdma"), &["rxe0", "rxe1"]);
    for command in ["registered 500000", "registered 500000 fork"] {
        tell_all(&mut ranks, command);
        // Each rank has sent 8 MB and received 8 MB. Only data that arrives before the receiver's
        // call is copied.
        let copied: u64 =
            all_say(&ranks, "ok ").iter().map(|line| line[3..].parse::<u64>().unwrap()).sum();
        assert!(copied <= 8_000_000, "{copied} bytes were copied");
    }
    let read =
        |pid: &str, file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let holds_device = |pid: &str| read(pid, "maps").contains("/dev/infiniband");
    let parent = ranks[1].id().to_string();
    let children = read(&parent, &format!("task/{parent}/children"));
    assert!(holds_device(&parent));
    assert_eq!(Vec::from_iter(children.split_whitespace().map(holds_device)), [false; 4]);
    ranks[1].signal(Signal::KILL);
    assert!(ranks[0].ask("barrier").starts_with("RankLost [1]"));
}

#[test]
fn the_command_measures_it_and_packets_have_their_traffic_class() {
    crate::guest::require();
    let all_packets = Protocol::from(i32::from(3u16.to_be()));
    let mut tap = Socket::new(Domain::PACKET, Type::DGRAM, Some(all_packets)).unwrap();
    let environment = environment(2, "auto")
        .set("ALLRAIL_RDMA_TRAFFIC_CLASS", 104)
        .set("ALLRAIL_RDMA_SERVICE_LEVEL", 3);
    let flags =
        ["bench", "--transport", "rdma", "--json", "--sizes", "8,1M", "--buffers", "registered"];
    let start = |rank| {
        environment.set("ALLRAIL_RAILS", format!("rxe{rank}")).start(&mut allrail(&flags), rank)
    };
    let mut ranks: [Process; 2] = [0, 1].map(start);
    let mut packet = [0; 24];
    // UDP to the port of RoCE v2.
    while (packet[0], packet[9], [packet[22], packet[23]]) != (0x45, 17, 4791u16.to_be_bytes()) {
        assert!(tap.read(&mut packet).unwrap() > 0);
    }
    drop(tap);
    assert_eq!(packet[1] & !3, 104);
    let (status, rows, log) = ranks[0].finish();
    assert!(status.success() && rows.len() == 2 && ranks[1].finish().0.success(), "{log}");
    let row: serde_json::Value = serde_json::from_str(&rows[1]).unwrap();
    assert!(row["wrong"] == 0 && row["rdma_work_requests"].as_u64() > Some(0), "{row}");
}

#[test]
fn the_port_check_times_each_cable_with_both_kinds_of_buffer() {
    crate::guest::require();
    let environment = environment(2, "rdma");
    let mut ranks = [(0, "rxe0,rxe2"), (1, "rxe1,rxe3")].map(|(rank, rails)| {
        environment.set("ALLRAIL_RAILS", rails).start(&mut allrail(&["check-ports"]), rank)
    });
    let (status, lines, log) = ranks[0].finish();
    assert!(status.success() && ranks[1].finish().0.success(), "{lines:#?} {log}");
    let rows = lines.iter().filter(|line| line.starts_with("ok    rdma:"));
    let rows = rows.map(|line| Vec::from_iter(line.split_whitespace().skip(1).take(3)).join(" "));
    let kinds = |ends| ["heap", "registered"].map(|kind| format!("{ends} {kind}"));
    assert_eq!(
        Vec::from_iter(rows),
        ["rdma:rxe0 rdma:rxe1", "rdma:rxe2 rdma:rxe3"].map(kinds).concat()
    );
}

#[test]
fn a_long_broadcast_takes_few_work_requests() {
    crate::guest::require();
    for buffers in ["heap", "registered"] {
        let environment = environment(2, "rdma");
        let flags = [
            "bench",
            "broadcast",
            "--json",
            "--sizes",
            "8M",
            "--iterations",
            "2",
            "--buffers",
            buffers,
        ];
        let mut ranks = [0, 1].map(|rank| {
            environment.set("ALLRAIL_RAILS", format!("rxe{rank}")).start(&mut allrail(&flags), rank)
        });
        let (status, rows, log) = ranks[0].finish();
        assert!(status.success() && ranks[1].finish().0.success(), "{log}");
        let row: serde_json::Value = serde_json::from_str(&rows[0]).unwrap();
        assert!(row["wrong"] == 0 && row["rdma_work_requests"].as_u64() <= Some(12 * 16), "{row}");
    }
}

#[test]
fn workers_share_the_copies_and_reductions() {
    crate::guest::require();
    let environment =
        environment(2, "rdma").set("ALLRAIL_WORKERS", 2).set("ALLRAIL_RAIL_THREADS", "on");
    let flags = ["bench", "--json", "--sizes", "16M", "--iterations", "1"];
    let mut ranks = [0, 1].map(|rank| {
        environment.set("ALLRAIL_RAILS", format!("rxe{rank}")).start(&mut allrail(&flags), rank)
    });
    let (status, rows, log) = ranks[0].finish();
    assert!(status.success() && rows.len() == 1 && ranks[1].finish().0.success(), "{log}");
}

#[test]
fn the_doctor_lists_ports_and_gids_and_opens_them() {
    crate::guest::require();
    let text = Process::start(&mut allrail(&["doctor"])).finish().1.join("\n");
    for part in ["rxe2: RoCE", "192.0.2.5, v2, on v2 (the default)", "the ports can be opened"] {
        assert!(text.contains(part), "{text}");
    }
}
