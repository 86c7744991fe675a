//! Many ranks on few, busy cores. `just test-crowds` runs these one at a time.

use crate::puppets::{JobEnvironment, all_do, ask_all, close_with_no_loss};
use allrail_integration::{Load, Process, memory_kib};

/// The shared memory that is resident in a process, including what other processes also map.
fn shared_kib(rank: &Process) -> u64 {
    memory_kib(rank.id(), "RssShmem")
}

#[test]
fn a_short_all_to_all_makes_little_memory_resident() {
    let mut ranks = JobEnvironment::by_default(8).connected();
    all_do(&mut ranks, "all-to-all 1");
    let most = ranks.iter().map(shared_kib).max().unwrap();
    assert!(most <= 7 * 32, "{most} KiB for 7 peers");
}

#[test]
#[ignore = "takes the whole machine: run `just test-crowds`"]
fn many_ranks_on_busy_cores_keep_their_shared_memory_and_at_most_16_mib_of_it() {
    let _load = Load::start();
    let mut ranks = JobEnvironment::by_default(128).connected();
    // The last two fill every ring, the small ones and then the large ones.
    for calls in ["all-to-all 1", "all-to-all 10000", "reduce 500000 1"] {
        all_do(&mut ranks, calls);
    }
    let most = ranks.iter().map(shared_kib).max().unwrap();
    assert!(most <= 16 << 10, "{most} KiB");
    close_with_no_loss(ranks);
}

#[test]
#[ignore = "takes the whole machine: run `just test-crowds`"]
fn many_ranks_on_busy_cores_keep_their_connections() {
    let _load = Load::start();
    let mut ranks = JobEnvironment::by_default(128).set("ALLRAIL_TRANSPORT", "tcp").connected();
    all_do(&mut ranks, "all-to-all 1");
    all_do(&mut ranks, "all-to-all 1000");
    close_with_no_loss(ranks);
}

#[test]
#[ignore = "takes the whole machine: run `just test-crowds`"]
fn a_rank_that_only_sends_keeps_its_link() {
    let _load = Load::start();
    let mut ranks = JobEnvironment::by_default(2).set("ALLRAIL_TRANSPORT", "tcp").connected();
    all_do(&mut ranks, "stream 2 5000 1");
    close_with_no_loss(ranks);
}

/// `DURATION` sets the test's length in seconds, and `TRANSPORT` its rail.
#[test]
#[ignore = "takes half an hour: run `just soak`"]
fn soak() {
    let variable = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let _load = Load::start();
    let environment =
        JobEnvironment::by_default(64).set("ALLRAIL_TRANSPORT", variable("TRANSPORT", "auto"));
    let mut ranks = environment.connected();
    let mut rounds = 0;
    let start = std::time::Instant::now();
    let seconds = variable("DURATION", "1800");
    while start.elapsed().as_secs() < seconds.parse().unwrap() {
        let answers = ask_all(&mut ranks, &format!("soak 30 {rounds}"), "ok ");
        rounds += answers[0][3..].parse::<u64>().unwrap();
    }
    println!("{rounds} rounds of calls in {:.0?}", start.elapsed());
    close_with_no_loss(ranks);
}
