//! Ranks that die or freeze, and connections that break.

use crate::puppets::{
    ENDLESS_REDUCE, JobEnvironment, all_do, all_say, ask_all, close_with_no_loss, tell_all,
};
use allrail_integration::Process;
use rustix::process::Signal;

/// Sends `signal` to `victim` during traffic. Checks that every survivor names the victim, and
/// repeats its error in later calls. Returns the first survivor's error.
fn lose_rank(mut ranks: Vec<Process>, victim: usize, signal: Signal) -> String {
    all_do(&mut ranks, "reduce 20000 2");
    tell_all(&mut ranks, ENDLESS_REDUCE);
    let lost = ranks.remove(victim);
    lost.signal(signal);
    let causes = all_say(&ranks, &format!("RankLost [{victim}] rank {victim} is lost"));
    for command in ["barrier", "health", "close"] {
        assert_eq!(ask_all(&mut ranks, command, ""), causes);
    }
    causes[0].clone()
}

#[test]
fn a_killed_rank_is_named_by_every_survivor() {
    for transport in ["shm", "tcp"] {
        for victim in [0, 3] {
            let environment = JobEnvironment::new(5).set("ALLRAIL_TRANSPORT", transport);
            lose_rank(environment.connected(), victim, Signal::KILL);
        }
    }
}

#[test]
fn a_rank_that_is_killed_or_differs_is_named_among_direct_calls() {
    let mut ranks = JobEnvironment::new(2).connected();
    all_do(&mut ranks, "reduce 2 1000");
    tell_all(&mut ranks, "reduce 2 1000000000");
    ranks.pop().unwrap().signal(Signal::KILL);
    all_say(&ranks, "RankLost [1] rank 1 is lost");

    let mut ranks = JobEnvironment::new(2).connected();
    for (rank, count) in ranks.iter_mut().zip([2, 3]) {
        rank.tell("reduce 2 1000");
        rank.tell(&format!("reduce {count} 1"));
    }
    all_say(&ranks, "ok");
    all_say(&ranks, "Mismatch");
}

#[test]
fn a_frozen_rank_is_named_by_every_survivor() {
    for (transport, victim) in [("shm", 0), ("tcp", 2)] {
        let environment = JobEnvironment::new(3)
            .set("ALLRAIL_TRANSPORT", transport)
            .set("ALLRAIL_HEARTBEAT_TIMEOUT", "2s");
        let error = lose_rank(environment.connected(), victim, Signal::STOP);
        assert!(error.ends_with("no heartbeat for 2s (ALLRAIL_HEARTBEAT_TIMEOUT)"), "{error}");
    }
}

#[test]
fn a_rank_0_that_thaws_to_find_the_others_gone_blames_itself() {
    let mut ranks = JobEnvironment::new(3).set("ALLRAIL_HEARTBEAT_TIMEOUT", "2s").connected();
    tell_all(&mut ranks, ENDLESS_REDUCE);
    ranks[0].signal(Signal::STOP);
    all_say(&ranks.split_off(1), "RankLost [0]");
    ranks[0].signal(Signal::CONT);
    all_say(&ranks, "RankLost [0]");
}

#[test]
fn a_rank_that_is_stopped_for_a_while_is_named_in_a_warning_and_carries_on() {
    let stop = |transport, victim: usize| {
        let mut ranks =
            JobEnvironment::by_default(3).set("ALLRAIL_TRANSPORT", transport).connected();
        ranks[victim].signal(Signal::STOP);
        tell_all(&mut ranks, "reduce 2000000 2");
        ranks[usize::from(victim == 0)]
            .logged(&format!("rank {victim} has sent no heartbeat for 10s"));
        std::thread::sleep(std::time::Duration::from_secs(5));
        ranks[victim].signal(Signal::CONT);
        all_say(&ranks, "ok");
        close_with_no_loss(ranks);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| stop("shm", 2));
        scope.spawn(|| stop("tcp", 2));
        stop("tcp", 0);
    });
}

#[test]
fn a_call_that_times_out_names_a_stopped_rank_before_a_late_one() {
    let mut ranks = JobEnvironment::by_default(3).set("ALLRAIL_TIMEOUT", "1s").connected();
    ranks[2].signal(Signal::STOP);
    let error = ranks[0].ask("barrier");
    assert!(error.starts_with("Timeout [2]") && error.contains("ALLRAIL_TIMEOUT"), "{error}");
}

#[test]
fn a_job_that_is_suspended_as_a_whole_carries_on() {
    let mut ranks = JobEnvironment::new(3).set("ALLRAIL_HEARTBEAT_TIMEOUT", "2s").connected();
    ranks.iter().for_each(|rank| rank.signal(Signal::STOP));
    std::thread::sleep(std::time::Duration::from_secs(3));
    ranks.iter().for_each(|rank| rank.signal(Signal::CONT));
    all_do(&mut ranks, "reduce 20000 50");
    all_do(&mut ranks, "close");
}

#[test]
fn the_same_coordinator_forms_a_fresh_group_after_a_failure_or_a_close() {
    let (environment, coordinator) = JobEnvironment::standalone(3);
    lose_rank(environment.connected(), 1, Signal::KILL);
    coordinator.logged("the job failed: rank 1 is lost");
    let mut ranks = environment.set("ALLRAIL_WORLD_SIZE", 2).connected();
    tell_all(&mut ranks, "close\nconnect\nreduce 10 2\nclose");
    (0..4).for_each(|_| drop(all_say(&ranks, "ok")));
}

#[test]
fn processes_can_form_one_job_after_another_around_rank_0() {
    let mut ranks = JobEnvironment::new(3).ranks();
    tell_all(&mut ranks, &["connect\nreduce 10 2\nclose"; 5].join("\n"));
    (0..15).for_each(|_| drop(all_say(&ranks, "ok")));
}

#[test]
fn a_job_outlives_a_standalone_coordinator_and_still_names_its_dead() {
    let without_coordinator = |transport| {
        let (environment, coordinator) = JobEnvironment::standalone(4);
        let ranks = environment
            .set("ALLRAIL_TRANSPORT", transport)
            .set("ALLRAIL_HEARTBEAT_TIMEOUT", "2s")
            .connected();
        drop(coordinator);
        ranks
    };
    lose_rank(without_coordinator("shm"), 2, Signal::KILL);
    lose_rank(without_coordinator("tcp"), 0, Signal::STOP);
    let mut ranks = without_coordinator("tcp");
    all_do(&mut ranks, "reduce 1000 2");
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.ask("close"), "ok"));
}

#[test]
fn connections_that_are_reset_are_replaced_without_a_wrong_element() {
    for count in [1000, 400_000] {
        let mut ranks = JobEnvironment::new(3).set("ALLRAIL_TRANSPORT", "tcp").connected();
        for (rank, process) in ranks.iter_mut().enumerate() {
            let command = if rank == 1 { "reduce-and-reset" } else { "reduce" };
            process.tell(&format!("{command} {count} 30"));
        }
        all_say(&ranks, "ok");
        all_do(&mut ranks, "close");
    }
}

#[test]
fn a_timeout_names_the_rank_that_is_late_and_reaches_it() {
    let mut ranks = JobEnvironment::new(4).set("ALLRAIL_TIMEOUT", "500ms").connected();
    let mut late = ranks.remove(2);
    let causes = ask_all(
        &mut ranks,
        "reduce 10 1",
        "Timeout [2] call 0 of group world (all-reduce) timed out after 500ms: rank 2 did not make the call",
    );
    assert_eq!(late.ask("reduce 10 2"), causes[0]);
}
