//! Distant, slow and lossy networks, on which nothing fails. No test here sets a timeout.

use super::elastic::three_members;
use super::{connected, environment};
use crate::puppets::{all_do, close_with_no_loss};
use allrail_integration::{Lab, Port};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

/// Runs `calls` on ranks that are spread over `hosts`, all behind ports like `port`.
#[track_caller]
fn run_calls(test: &str, hosts: usize, ranks: usize, port: Port, calls: &[&str]) {
    let lab = Lab::new(test, hosts);
    let _switch = lab.switch("a", "10.0.0.#/24", port);
    let places = Vec::from_iter((0..ranks).map(|rank| rank * hosts / ranks));
    let mut ranks = connected(&lab, &environment(ranks, "10.0.0.1"), &places);
    calls.iter().for_each(|line| all_do(&mut ranks, line));
    close_with_no_loss(ranks);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn long_messages_cross_a_round_trip_of_300_ms() {
    run_calls("distant", 2, 2, Port::new(50.0, 300), &["stream 262144 16 0"]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn a_job_starts_works_and_closes_with_a_round_trip_of_a_second() {
    run_calls("second", 3, 3, Port::new(50.0, 1000), &["everything 1000"]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn sixty_four_links_share_50_megabits() {
    run_calls("shared", 2, 16, Port::new(50.0, 2), &["all-to-all 131072"]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn three_hosts_have_2_megabits_and_seconds_of_queue() {
    let port = Port { queue: Duration::from_secs(3), ..Port::new(2.0, 20) };
    run_calls("queue", 3, 3, port, &["all-to-all 262144", "reduce 262144 1"]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn dozens_of_links_share_1_megabit() {
    run_calls("narrow", 3, 12, Port::new(1.0, 20), &["all-to-all 16384"]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn one_packet_in_twenty_is_lost() {
    let port = Port { loss: 0.05, ..Port::new(50.0, 50) };
    run_calls("lossy", 3, 6, port, &["everything 10000", "reduce 10 20"]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn closing_waits_for_data_that_is_still_on_its_way() {
    // These sends return at once, and take over 10 s to arrive.
    let lab = Lab::new("closing", 2);
    let _switch = lab.switch("a", "10.0.0.#/24", Port::new(1.0, 20));
    let mut ranks = connected(&lab, &environment(2, "10.0.0.1"), &[0, 1]);
    ranks[1].tell("stream 32768 15 0");
    assert_eq!(ranks[0].ask("stream 32768 15 0"), "ok");
    assert_eq!([ranks[0].ask("close"), ranks[1].line(), ranks[1].ask("close")], ["ok"; 3]);
}

#[test]
#[ignore = "needs root: run `just test-networks`"]
fn elastic_members_stay_when_other_traffic_suddenly_fills_seconds_of_queue() {
    let lab = Lab::new("flood", 4);
    let port = Port { queue: Duration::from_secs(3), ..Port::new(1.0, 20) };
    let _switch = lab.switch("a", "10.0.0.#/24", port);
    let (mut elastic_job, members) = three_members(&lab);
    let listener = lab.inside(2, || TcpListener::bind("10.0.0.3:7").unwrap());
    let connect = |_| {
        let sender = lab.inside(1, || TcpStream::connect("10.0.0.3:7").unwrap());
        (sender, listener.accept().unwrap().0)
    };
    std::thread::scope(|scope| {
        for (mut sender, mut receiver) in Vec::from_iter((0..16).map(connect)) {
            scope.spawn(move || sender.write_all(&vec![0; 200_000]).unwrap());
            scope.spawn(move || receiver.read_to_end(&mut Vec::new()).unwrap());
        }
    });
    let log = elastic_job.coordinator.log();
    assert!(log.iter().all(|line| !line.contains("is lost")), "{log:#?}");
    elastic_job.await_size(&members, 3);
}
