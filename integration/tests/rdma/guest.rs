//! Helpers for jobs on the four Soft-RoCE devices of the QEMU guest.

use crate::puppets::{JobEnvironment, PUPPET, all_do};
use allrail_integration::Process;
use std::process::Command;

/// Even ranks have one end of both cables, and odd ranks the other.
pub const ENDS: [&str; 4] = ["rxe0,rxe2", "rxe1,rxe3", "rxe0,rxe2", "rxe1,rxe3"];

/// Panics outside the guest, since these tests reconfigure network devices.
pub fn require() {
    assert!(std::env::var_os("IN_GUEST").is_some(), "this needs the guest: run `just test-rdma`");
}

/// A job's environment, with a long link timeout: the emulated CPU is about fifty times slower than
/// a real one.
pub fn environment(size: usize, transport: &str) -> JobEnvironment {
    require();
    JobEnvironment::new(size).set("ALLRAIL_TRANSPORT", transport).set("ALLRAIL_LINK_TIMEOUT", "5s")
}

/// Connects a rank on each list of rails.
#[track_caller]
pub fn connected(environment: &JobEnvironment, rails: &[&str]) -> Vec<Process> {
    let start = |(rank, rails)| environment.set("ALLRAIL_RAILS", rails).rank(rank);
    let mut ranks: Vec<_> = rails.iter().enumerate().map(start).collect();
    all_do(&mut ranks, "connect");
    ranks
}

/// A puppet that starts after `setup` has run in a mount namespace of its own.
pub fn after(setup: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &format!("{setup} && exec \"$0\""), PUPPET]);
    command
}

/// A puppet with its own boot id, so that other ranks take it to be on another host.
pub fn host(number: usize) -> Command {
    after(&format!(
        "echo {number} > /tmp/id{number} && mount --bind /tmp/id{number} /proc/sys/kernel/random/boot_id"
    ))
}

#[track_caller]
pub fn run(line: &str) {
    require();
    assert!(Command::new("sh").args(["-c", line]).status().unwrap().success(), "{line}");
}

/// How many packets each RDMA device has sent.
pub fn packets() -> [u64; 4] {
    [0, 1, 2, 3]
        .map(|device| number(&format!("infiniband/rxe{device}/ports/1/hw_counters/sent_pkts")))
}

/// Reads a counter from a file under `/sys/class`.
pub fn number(path: &str) -> u64 {
    std::fs::read_to_string(format!("/sys/class/{path}")).unwrap().trim().parse().unwrap()
}
