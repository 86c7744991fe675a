//! Compares an all-reduce between three distant hosts with Gloo and with one plain TCP stream:
//! `wan-speed PUPPET PYTHON GLOO_PUPPET`. It needs root, iproute2, nftables and TAP devices.

use allrail_integration::{Lab, Port, Process};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::{Duration, Instant};

const HOSTS: usize = 3;
const BYTES: usize = 16 << 20;
/// What each host must send in one all-reduce, whatever the algorithm.
const BUS_BYTES: usize = 2 * BYTES * (HOSTS - 1) / HOSTS;
/// How many consecutive calls are timed, after one call that warms up the connections.
const CALLS: usize = 3;
const ROUNDS: usize = 3;

fn megabits(time: Duration) -> f64 {
    (8 * BUS_BYTES * CALLS) as f64 / time.as_secs_f64() / 1e6
}

fn all_do(ranks: &mut [Process], line: &str) {
    ranks.iter_mut().for_each(|rank| rank.tell(line));
    ranks.iter().for_each(|rank| assert_eq!(rank.line(), "ok"));
}

fn all_reduce(lab: &Lab, command: &[&str], verb: &str) -> f64 {
    let start = |host: usize| {
        let variables = [
            ("MASTER_ADDR", "10.0.0.1".to_owned()),
            ("MASTER_PORT", "29500".into()),
            ("WORLD_SIZE", HOSTS.to_string()),
            ("RANK", host.to_string()),
            ("GLOO_SOCKET_IFNAME", "wan".into()),
            ("ALLRAIL_TOKEN", "bench".into()),
        ];
        Process::start(lab.command(host, command[0]).args(&command[1..]).envs(variables))
    };
    let mut ranks = Vec::from_iter((0..HOSTS).map(start));
    all_do(&mut ranks, "connect");
    all_do(&mut ranks, &format!("{verb} {} 1", BYTES / 4));
    let start = Instant::now();
    all_do(&mut ranks, &format!("{verb} {} {CALLS}", BYTES / 4));
    megabits(start.elapsed())
}

/// Measures one TCP stream that carries the same number of bytes on an otherwise idle network.
fn stream(lab: &Lab) -> f64 {
    let listener = lab.inside(1, || TcpListener::bind("10.0.0.2:0").unwrap());
    let mut sender = lab.inside(0, || TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let (mut receiver, _) = listener.accept().unwrap();
    let mut transfer = |calls: usize| {
        let start = Instant::now();
        let mut room = vec![0; calls * BUS_BYTES];
        std::thread::scope(|scope| {
            scope.spawn(|| sender.write_all(&vec![0; calls * BUS_BYTES]).unwrap());
            receiver.read_exact(&mut room).unwrap();
        });
        start.elapsed()
    };
    transfer(1);
    megabits(transfer(CALLS))
}

fn main() -> ExitCode {
    let [_, puppet, python, gloo] = &Vec::from_iter(std::env::args())[..] else {
        panic!("three arguments")
    };
    println!(
        "| round trip | plain stream, Mbit/s | allrail | of the stream | with a ring forced | of the stream | Gloo | of the stream | with int8 | of the stream |"
    );
    println!("|---|---:|---:|---:|---:|---:|---:|---:|---:|---:|");
    let mut has_missed = false;
    for round_trip_ms in [1, 50, 300] {
        let lab = Lab::new("wan", HOSTS);
        let _switch = lab.switch("wan", "10.0.0.#/24", Port::new(100.0, round_trip_ms));
        let round = |()| {
            let ours = ["reduce", "reduce-by-ring", "reduce-compressed"]
                .map(|verb| all_reduce(&lab, &[puppet], verb));
            [stream(&lab), ours[0], ours[1], all_reduce(&lab, &[python, gloo], "reduce"), ours[2]]
        };
        let rounds = [(); ROUNDS].map(round);
        let [plain, ours, ring, theirs, int8] = [0, 1, 2, 3, 4].map(|column| {
            let mut speeds = rounds.map(|round| round[column]);
            speeds.sort_by(f64::total_cmp);
            speeds[ROUNDS / 2]
        });
        let share = |speed: f64| format!("{speed:.1} | {:.0}%", 100.0 * speed / plain);
        let shares = [ours, ring, theirs, int8].map(share).join(" | ");
        println!("| {round_trip_ms} ms | {plain:.1} | {shares} |");
        has_missed |= ours < theirs || ours < 0.9 * plain;
    }
    if has_missed {
        eprintln!("allrail is slower than Gloo, or below 90% of the stream");
    }
    ExitCode::from(u8::from(has_missed))
}
