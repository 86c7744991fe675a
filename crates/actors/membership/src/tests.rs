use crate::state::{Action, MembershipConfig, MembershipState, StreamEnd};
use allrail_actor::JobChange;
use allrail_proto::coordinator_message::Body as FromCoordinator;
use allrail_proto::notice::News;
use allrail_proto::{Contact, Departure, Echo, Pong, View, Waiting, Welcome};
use allrail_types::{Error, ErrorKind, MemberNames, Timeout};
use std::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Rank 1 of 4, with a seat and a start-up timeout of a second.
fn seated(embedded: bool) -> MembershipState {
    let contact = Contact::default();
    let coordinator = "head:1".into();
    let mut state = MembershipState::new(MembershipConfig {
        rank: 1,
        world_size: 4,
        contact,
        job_name: String::new(),
        coordinator,
        heartbeat_timeout: Timeout::explicit(ms(10_000)),
        application: None,
        startup_timeout: ms(1000),
        names: MemberNames::RANKS,
    });
    state.join(ms(1000), ms(0));
    state
        .message(FromCoordinator::Welcome(Welcome { job: 5, embedded, others: Vec::new() }), ms(0));
    state
}

fn admitted(embedded: bool) -> MembershipState {
    let mut state = seated(embedded);
    state.message(FromCoordinator::View(View::default()), ms(0));
    state.same_host = vec![true; 4];
    state.actions.clear();
    state
}

fn failures(state: &mut MembershipState) -> Vec<String> {
    let failure = |action| match action {
        Action::JobChange(JobChange::Failed(error)) => Some(error.to_string()),
        _ => None,
    };
    state.actions.drain(..).filter_map(failure).collect()
}

fn told(state: &mut MembershipState) -> Option<(String, Vec<u32>)> {
    state.actions.drain(..).find_map(|action| match action {
        Action::Notify(News::Fault(fault), peers) => Some((fault.message, peers)),
        _ => None,
    })
}

fn departure(member: u32) -> News {
    News::Departure(Departure { member, ..Default::default() })
}

#[test]
fn a_timeout_names_the_ranks_that_never_came() {
    let mut state = seated(true);
    state.message(
        FromCoordinator::Waiting(Waiting { round: 0, missing: vec![2, 3], present: 0 }),
        ms(1),
    );
    state.tick(ms(1000));
    state.tick(ms(1300));
    assert_eq!(
        told(&mut state).unwrap().0,
        "start-up timed out after 1s: ranks 2 and 3 never came (ALLRAIL_STARTUP_TIMEOUT)"
    );
}

#[test]
fn the_coordinators_cause_wins_over_a_members_own() {
    let mut state = admitted(false);
    state.report(&MemberNames::RANKS.lost(2, "its link closed"), 0, ms(1));
    state.apply_news(News::Fault((&MemberNames::RANKS.lost(3, "killed")).into()));
    state.apply_news(News::Fault((&MemberNames::RANKS.lost(0, "later")).into()));
    assert_eq!(failures(&mut state), ["rank 3 is lost: killed"]);
}

#[test]
fn a_suspect_that_turns_out_to_have_left_is_cleared() {
    let mut state = admitted(false);
    state.report(&MemberNames::RANKS.lost(2, "its link closed"), 0, ms(1));
    state.apply_news(departure(2));
    state.tick(ms(5000));
    assert_eq!(told(&mut state), None);
}

#[test]
fn a_suspect_is_not_blamed_while_the_coordinator_is_silent_for_less_than_the_timeout() {
    let waiting = || {
        let mut state = admitted(false);
        state.report(&MemberNames::RANKS.lost(2, "its link closed"), 0, ms(1));
        (1..=90).for_each(|tick| state.tick(ms(100 * tick)));
        assert_eq!(told(&mut state), None);
        state
    };
    let mut state = waiting();
    state.message(FromCoordinator::Echo(Echo { sent_us: 9_000_000, ..Echo::default() }), ms(9000));
    state.tick(ms(9100));
    state.apply_news(departure(2));
    state.tick(ms(10_000));
    assert_eq!(told(&mut state), None);

    let mut state = waiting();
    state.tick(ms(10_000));
    assert_eq!(told(&mut state), Some(("rank 2 is lost: its link closed".into(), vec![0, 3])));
}

#[test]
fn a_fault_that_follows_a_suspicion_is_reported_once_that_is_cleared() {
    let mut state = admitted(false);
    state.report(&MemberNames::RANKS.lost(2, "its link closed"), 0, ms(1));
    state.report(&Error::blaming(ErrorKind::Mismatch, &[2], "two roots"), 0, ms(2));
    state.tick(ms(1000));
    assert_eq!(told(&mut state), None);
    state.apply_news(departure(2));
    state.tick(ms(1300));
    assert_eq!(told(&mut state), Some(("two roots".into(), vec![0, 3])));
}

#[test]
fn losing_an_embedded_coordinator_is_losing_rank_0_unless_it_left() {
    let absent = || StreamEnd::Absent("refused".into());
    let mut state = admitted(true);
    state.ended(absent(), ms(1));
    assert!(failures(&mut state)[0].starts_with("rank 0 is lost"));

    let mut state = admitted(true);
    state.tick(ms(10_000));
    let message = "rank 0 is lost: it has sent no heartbeat for 10s (ALLRAIL_HEARTBEAT_TIMEOUT)";
    assert_eq!(told(&mut state), Some((message.into(), vec![2, 3])));

    let mut state = admitted(true);
    state.apply_news(departure(0));
    state.ended(absent(), ms(1));
    assert!(failures(&mut state).is_empty());
}

#[test]
fn a_leaver_that_has_lost_its_stream_blames_nobody_who_may_have_left_too() {
    let mut state = admitted(true);
    state.pinged(2, None, ms(1));
    state.leave(Vec::new(), ms(10_000), ms(2));
    state.ended(StreamEnd::Broken("reset".into()), ms(3));
    state.tick(ms(20));
    state.ended(StreamEnd::Absent("refused".into()), ms(21));
    state.tick(ms(300));
    let outcomes = state.actions.drain(..);
    let outcomes = outcomes.filter(|it| matches!(it, Action::Notify(..) | Action::JobChange(_)));
    assert_eq!(Vec::from_iter(outcomes), [Action::Notify(departure(1), vec![0, 2, 3])]);
}

#[test]
fn without_a_coordinator_each_member_watches_the_next() {
    let mut state = admitted(false);
    state.apply_news(departure(2));
    state.ended(StreamEnd::Absent("refused".into()), ms(0));
    state.tick(ms(500));
    assert!(state.actions.contains(&Action::Ping(3)));
    state.pinged(3, Some(Pong::default()), ms(5000));
    state.tick(ms(12_000));
    state.tick(ms(13_000));
    assert_eq!(told(&mut state), None);
    state.tick(ms(15_000));
    state.tick(ms(15_300));
    let message = "rank 3 is lost: it has sent no heartbeat for 10s (ALLRAIL_HEARTBEAT_TIMEOUT)";
    assert_eq!(told(&mut state), Some((message.into(), vec![0])));
}

#[test]
fn a_member_that_misses_the_coordinator_asks_other_hosts_whose_fault_that_is() {
    let change = |answer: Option<Pong>| {
        let mut state = admitted(true);
        state.same_host = vec![false, true, false, false];
        state.tick(ms(9000));
        assert!(state.actions.contains(&Action::Ping(3)));
        answer.into_iter().for_each(|pong| state.pinged(3, Some(pong), ms(9500)));
        state.tick(ms(10_000));
        told(&mut state).unwrap().0
    };
    let pong = |hears_coordinator| Some(Pong { hears_coordinator, ..Pong::default() });
    assert!(change(None).starts_with("rank 1 is lost: it has heard no other host"));
    assert!(change(pong(true)).starts_with("rank 1 is lost: it has been the only one"));
    assert!(change(pong(false)).starts_with("rank 0 is lost: it has sent no heartbeat"));
}

#[test]
fn a_long_round_trip_gives_the_coordinator_longer_to_clear_a_suspect() {
    let mut state = admitted(false);
    state.message(FromCoordinator::Echo(Echo { round_trip_us: 500_000, ..Echo::default() }), ms(1));
    state.report(&MemberNames::RANKS.lost(2, "its link closed"), 0, ms(1));
    state.message(FromCoordinator::Waiting(Waiting::default()), ms(6800));
    state.tick(ms(6900));
    assert_eq!(told(&mut state), None);
    state.tick(ms(7100));
    assert!(told(&mut state).is_some());
}

#[test]
fn a_member_that_wakes_from_a_long_stop_believes_the_coordinator_and_otherwise_blames_itself() {
    let killed = || News::Fault((&MemberNames::RANKS.lost(2, "killed")).into());
    let [mut told, mut alone] = [(); 2].map(|()| admitted(false));
    told.just_suspended = Some(ms(20_000));
    told.message(FromCoordinator::Notice(killed().into()), ms(1));
    assert_eq!(failures(&mut told), ["rank 2 is lost: killed"]);
    alone.just_suspended = Some(ms(20_000));
    alone.apply_news(killed());
    let own = failures(&mut alone).remove(0);
    assert!(own.starts_with("rank 1 is lost") && own.ends_with("rank 2 is lost: killed"), "{own}");
}

#[test]
fn the_round_trip_keeps_a_peak_on_a_slow_network_and_forgets_an_outage_on_a_fast_one() {
    let after_a_peak = |usual: u64| {
        let mut state = admitted(false);
        state.message(FromCoordinator::Echo(Echo::default()), ms(2000));
        state.message(
            FromCoordinator::Echo(Echo { sent_us: 2_000_000, ..Echo::default() }),
            ms(2000 + usual),
        );
        state.round_trip()
    };
    assert_eq!([after_a_peak(80), after_a_peak(1)], [ms(1760), ms(32)]);
}

#[test]
fn a_mismatch_in_an_epoch_that_has_ended_does_not_fail_an_elastic_job() {
    let mut state = MembershipState::new(MembershipConfig {
        rank: 0,
        world_size: 2,
        contact: Default::default(),
        job_name: String::new(),
        coordinator: String::new(),
        heartbeat_timeout: allrail_types::Timeout::by_default(ms(10_000)),
        application: Some(Default::default()),
        startup_timeout: ms(10_000),
        names: MemberNames::RANKS,
    });
    let epoch =
        allrail_proto::Epoch { number: 2, seats: vec![0], since: vec![1], ..Default::default() };
    state.message(allrail_proto::coordinator_message::Body::Epoch(epoch), ms(0));
    let error = allrail_types::Error::new(allrail_types::ErrorKind::Mismatch, "they differ");
    for (epoch, fails) in [(1, false), (2, true)] {
        state.report(&error, epoch, ms(0));
        state.tick(ms(1000));
        let notifies = |action| matches!(action, Action::Notify(..));
        assert_eq!(state.actions.drain(..).any(notifies), fails, "in epoch {epoch}");
    }
}
