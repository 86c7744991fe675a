//! Closing a communicator.

use crate::puppets::{JobEnvironment, all_do, ask_all};
use allrail::{Algorithm, ErrorKind, Op};
use allrail_integration::{Job, RAILS};
use rustix::process::Signal;
use std::time::Duration;

#[test]
fn closing_finishes_queued_calls_and_fails_only_those_that_still_need_the_leaver() {
    for transport in RAILS {
        Job::new(4).over(transport).run(|world| {
            let handles: Vec<_> = (0..5)
                .map(|_| world.queue().all_reduce(vec![1; 200_000], Op::Sum).unwrap())
                .collect();
            if world.rank() == 2 {
                return world.close().unwrap();
            }
            let error = world.all_reduce(&mut vec![1; 200_000], Op::Sum).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLeft, &[2][..]));
            assert_eq!(error.to_string(), "rank 2 has left, but call 5 of group world needs it");
            assert_eq!(world.health(), Err(error));
            handles
                .into_iter()
                .for_each(|handle| assert!(handle.wait().unwrap().iter().all(|&sum| sum == 4)));
        });
    }
}

#[test]
fn a_call_that_could_never_run_says_so_though_a_rank_has_left() {
    Job::new(2).with(|_, settings| settings.deterministic(true)).run(|world| {
        if world.rank() == 0 {
            let refusal = |group: &allrail::Group| group.all_reduce(&mut [1], Op::Sum).unwrap_err();
            assert_eq!(refusal(&world).kind(), ErrorKind::RankLeft);
            assert_eq!(refusal(&world.with_algorithm(Algorithm::Ring)).kind(), ErrorKind::Invalid);
        }
    });
}

#[test]
fn a_handle_that_outlives_its_communicator_is_refused() {
    Job::new(2).run(|world| {
        let group = world.clone();
        world.close().unwrap();
        assert_eq!(group.barrier().unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(group.named_barrier("late").unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn closing_with_a_call_that_cannot_finish_gives_up_and_says_so() {
    let given_up = std::sync::Barrier::new(2);
    Job::new(2).with(|_, settings| settings.close_timeout(Duration::from_millis(100))).run(
        |world| {
            let error = if world.rank() == 0 {
                let handle = world.queue().all_reduce(vec![7], Op::Sum).unwrap();
                world.close().unwrap_err();
                given_up.wait();
                handle.wait().unwrap_err().error
            } else {
                given_up.wait();
                world.named_barrier("never").unwrap_err()
            };
            assert_eq!(
                error.to_string(),
                "rank 0 closed its communicator, and after 100ms a call was still unfinished (ALLRAIL_CLOSE_TIMEOUT)"
            );
        },
    );
}

#[test]
fn a_peer_that_is_paused_still_hears_of_a_departure_without_a_coordinator() {
    let (environment, coordinator) = JobEnvironment::standalone(2);
    let mut ranks = environment.connected();
    drop(coordinator);
    ranks[1].signal(Signal::STOP);
    ranks[0].tell("close");
    std::thread::sleep(Duration::from_secs(1));
    ranks[1].signal(Signal::CONT);
    assert_eq!(ranks[0].line(), "ok");
    assert!(ranks[1].ask("barrier").starts_with("RankLeft [0]"));
}

#[test]
fn a_close_timeout_ends_the_wait_for_a_stopped_rank_0() {
    let mut ranks = JobEnvironment::new(3).set("ALLRAIL_CLOSE_TIMEOUT", "1s").connected();
    ranks[0].signal(Signal::STOP);
    // Without the close timeout, this would wait 10 min for the heartbeat timeout, and the test
    // would fail.
    assert_eq!(ranks[2].ask("close"), "ok");
    ranks[0].signal(Signal::CONT);
    all_do(&mut ranks[..2], "close");
}

#[test]
fn the_others_outlast_rank_0_and_its_coordinator() {
    let mut ranks = JobEnvironment::new(3).set("ALLRAIL_CLOSE_TIMEOUT", "1s").connected();
    all_do(&mut ranks, "reduce 1000 2");
    for mut rank in ranks {
        assert_eq!(rank.ask("close"), "ok");
        assert!(rank.finish().0.success());
    }
}

#[test]
fn closing_finishes_a_queued_named_barrier() {
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            std::thread::sleep(Duration::from_millis(200));
            return world.named_barrier("last").unwrap();
        }
        let handle = world.queue().named_barrier("last").unwrap();
        world.close().unwrap();
        handle.wait().unwrap();
    });
}

#[test]
fn two_ranks_can_close_with_sends_that_neither_receives() {
    Job::new(2).with(|_, settings| settings.inbox(0)).run(|world| {
        let send = world.queue().send(vec![0u8; 32 << 20], 1 - world.rank(), 0).unwrap();
        world.barrier().unwrap();
        world.close().unwrap();
        assert_eq!(send.wait().unwrap_err().error.kind(), ErrorKind::RankLeft);
    });
}

#[test]
fn what_a_rank_sent_before_it_left_counts_however_many_groups_it_had() {
    Job::new(2).run(|world| {
        let groups = Vec::from_iter((0..5000).map(|_| world.subgroup(&[0, 1]).unwrap()));
        if world.rank() == 0 {
            groups.into_iter().take(600).for_each(|group| group.broadcast(&mut [7], 0).unwrap());
            return world.close().unwrap();
        }
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::RankLeft);
        for group in &groups[..600] {
            let mut value = [0];
            group.broadcast(&mut value, 0).unwrap();
            assert_eq!(value, [7]);
        }
        assert_eq!(groups[0].barrier().unwrap_err().kind(), ErrorKind::RankLeft);
    });
}

#[test]
fn what_has_arrived_whole_is_delivered_though_its_sender_exited_without_closing() {
    for transport in RAILS {
        let mut ranks = JobEnvironment::new(5).set("ALLRAIL_TRANSPORT", transport).connected();
        let mut root = ranks.remove(0);
        for line in ["broadcast 4 0", "send 1000 1", "broadcast 9 0"] {
            assert_eq!(root.ask(line), "ok");
        }
        root.signal(Signal::KILL);
        ask_all(&mut ranks, "named never", "RankLost [0]");
        all_do(&mut ranks, "broadcast 4 0");
        all_do(&mut ranks, "broadcast 9 0");
        assert_eq!(ranks[0].ask("receive 1000 0"), "ok");
        for line in ["receive 1000 0", "broadcast 4 0", "broadcast 4 1", "barrier", "close"] {
            ask_all(&mut ranks, line, "RankLost [0]");
        }
    }
}

#[test]
fn a_receiver_that_hears_of_the_exit_before_it_has_read_the_data_still_gets_it() {
    for transport in RAILS {
        let mut ranks = JobEnvironment::new(2).set("ALLRAIL_TRANSPORT", transport).connected();
        ranks[0].signal(Signal::STOP);
        for _ in 0..20 {
            assert_eq!(ranks[1].ask("broadcast 500 1"), "ok");
        }
        ranks.pop().unwrap().signal(Signal::KILL);
        ranks[0].signal(Signal::CONT);
        assert!(ranks[0].ask("named never").starts_with("RankLost [1]"));
        (0..20).for_each(|_| all_do(&mut ranks, "broadcast 500 1"));
    }
}

#[test]
fn ranks_that_each_take_themselves_for_the_root_hear_of_it_by_closing() {
    for (transport, round) in RAILS.into_iter().flat_map(|rail| (0..25).map(move |at| (rail, at))) {
        let errors = Job::new(2).over(transport).run(|world| {
            std::thread::sleep(Duration::from_micros(200 * round * world.rank() as u64));
            let outcome = world.broadcast(&mut [0u8; 16], world.rank());
            outcome.and(world.close()).err().map(|error| error.kind())
        });
        assert!(errors.contains(&Some(ErrorKind::Mismatch)), "{transport} {round}: {errors:?}");
    }
}
