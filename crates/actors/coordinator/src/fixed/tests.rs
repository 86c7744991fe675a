use super::{FixedState, FromMember, Occupancy, ToMember};
use crate::action::Action;
use crate::admission::Refusal;
use allrail_proto::notice::News;
use allrail_proto::{Contact, Contribution, Departure, Heartbeat, Hello, Notice};
use allrail_types::MemberNames;
use std::time::Duration;

const START: Duration = Duration::ZERO;

fn hello(rank: u32, world_size: u32, incarnation: u64) -> Hello {
    let contact = Some(Contact {
        incarnation,
        address: format!("127.0.0.1:{}", 1000 + incarnation),
        ..Contact::default()
    });
    Hello {
        protocol_version: allrail_wire::PROTOCOL_VERSION,
        rank,
        world_size,
        contact,
        heartbeat_timeout_ms: 10_000,
        ..Hello::default()
    }
}

/// A job of `size` whose first `seated` ranks have joined, each on the session of its number.
fn job(size: u32, seated: u32) -> FixedState {
    let mut state = FixedState::new(None, None, 7);
    (0..seated)
        .for_each(|rank| state.hello(rank.into(), &hello(rank, size, (rank + 1).into()), START));
    state.actions.clear();
    state
}

fn sent(state: &mut FixedState, to: u64) -> Vec<ToMember> {
    let to_it = |action| match action {
        Action::Send(session, body) if session == to => Some(body),
        _ => None,
    };
    state.actions.drain(..).filter_map(to_it).collect()
}

fn faults(state: &mut FixedState, to: u64) -> Vec<String> {
    let fault = |body| match body {
        ToMember::Notice(Notice { news: Some(News::Fault(fault)), .. }) => Some(fault.message),
        _ => None,
    };
    sent(state, to).into_iter().filter_map(fault).collect()
}

fn refusal(state: &mut FixedState, hello: &Hello) -> Option<Refusal> {
    state.hello(99, hello, START);
    state.actions.drain(..).find_map(|action| {
        if let Action::Refuse(_, refusal) = action { Some(refusal) } else { None }
    })
}

fn leave(state: &mut FixedState, member: u32) {
    let news = News::Departure(Departure { member, ..Default::default() });
    state.message(member.into(), FromMember::Notice(news.into()), START);
}

fn lost(rank: u32, how: &str) -> FromMember {
    FromMember::Notice(News::Fault((&MemberNames::RANKS.lost(rank, how)).into()).into())
}

#[test]
fn every_refusal_gives_its_reason() {
    let same_address =
        Some(Contact { incarnation: 9, address: "127.0.0.1:1001".into(), ..Contact::default() });
    for (seated, hello, reason) in [
        (
            1,
            Hello { protocol_version: 1, ..hello(1, 2, 9) },
            "it speaks protocol version 1, and the coordinator 6",
        ),
        (
            1,
            Hello { job_name: "b".into(), ..hello(1, 2, 9) },
            r#"it belongs to job "b", but job "" is using this address: give each its own ALLRAIL_COORDINATOR"#,
        ),
        (1, hello(1, 3, 9), "it has world size 3, but this job has 2"),
        (0, hello(0, 0, 9), "a world of 0 ranks is not between 1 and 16384"),
        (0, hello(2, 2, 9), "a world of 2 has no rank 2"),
        (0, Hello { contact: None, ..hello(0, 2, 9) }, "it gave no IP address and port"),
        (1, hello(0, 2, 9), "rank 0 was given twice: 127.0.0.1:1001 has it"),
        (
            1,
            Hello { contact: same_address, ..hello(1, 2, 9) },
            "the address 127.0.0.1:1001 was given twice: rank 0 has it",
        ),
        (1, hello(0, 2, 1), "rank 0 already has a stream to the coordinator"),
        (2, hello(1, 2, 9), "the group is full: all of its 2 ranks have joined"),
        (0, Hello { job: 5, ..hello(0, 2, 9) }, "the coordinator does not know that job"),
    ] {
        assert_eq!(refusal(&mut job(2, seated), &hello), Some(Refusal::Final(reason.into())));
    }
}

#[test]
fn members_hear_who_is_missing_and_then_the_outcome() {
    let mut state = job(3, 3);
    let contribute = |state: &mut FixedState, session: u64| {
        let part = Contribution { round: 1, value: vec![session as u8], epoch: 1 };
        state.message(session, FromMember::Contribution(part), START);
    };
    contribute(&mut state, 1);
    contribute(&mut state, 1);
    assert!(
        matches!(&sent(&mut state, 1)[..], [_, ToMember::Waiting(waiting)] if waiting.missing == [0, 2])
    );
    contribute(&mut state, 2);
    contribute(&mut state, 0);
    assert!(
        matches!(&sent(&mut state, 1)[..], [ToMember::Outcome(outcome)] if outcome.by_rank() == [[0], [1], [2]])
    );
}

#[test]
fn silence_is_fatal_and_only_the_first_cause_is_passed_on() {
    let mut state = job(3, 3);
    (0..2).for_each(|session| {
        state.message(session, FromMember::Heartbeat(Heartbeat::default()), Duration::from_secs(6))
    });
    state.tick(Duration::from_secs(9));
    assert!(faults(&mut state, 0).is_empty());
    state.tick(Duration::from_secs(10));
    state.message(1, lost(0, "later"), Duration::from_secs(10));
    assert_eq!(
        faults(&mut state, 0),
        ["rank 2 is lost: it has sent no heartbeat for 10s (ALLRAIL_HEARTBEAT_TIMEOUT)"]
    );
}

#[test]
fn a_broken_stream_is_no_death_until_a_probe_says_so() {
    let mut state = job(2, 2);
    let contact = hello(1, 2, 2).contact.unwrap();
    state.disconnected(1);
    assert_eq!(state.actions.pop_front(), Some(Action::Probe(1, contact.clone())));
    assert_eq!(refusal(&mut state, &hello(1, 2, 2)), None);
    state.vanished(1, &contact);
    assert!(faults(&mut state, 0).is_empty());
    state.disconnected(99);
    state.vanished(1, &contact);
    assert_eq!(
        faults(&mut state, 0),
        ["rank 1 is lost: its process ended without closing its communicator"]
    );
}

#[test]
fn nobody_stays_for_a_member_that_left_while_its_stream_was_broken() {
    let mut state = job(2, 2);
    state.disconnected(1);
    state.has_ended(1, &hello(1, 2, 2).contact.unwrap(), None);
    assert!(faults(&mut state, 0).is_empty());
    leave(&mut state, 0);
    state.disconnected(0);
    assert_eq!(state.occupancy(), Occupancy::Vacant);
}

#[test]
fn a_leaver_is_not_lost_and_a_fresh_group_follows_the_last() {
    let mut state = job(2, 2);
    leave(&mut state, 1);
    state.message(0, lost(1, "link closed"), START);
    assert!(faults(&mut state, 0).is_empty());
    assert!(matches!(refusal(&mut state, &hello(1, 2, 9)), Some(Refusal::NotYet(_))));
    leave(&mut state, 0);
    assert_eq!(refusal(&mut state, &hello(2, 5, 9)), None);
}

/// Three ranks, each on a host of its own.
struct Hosts {
    state: FixedState,
    now: Duration,
}

impl Hosts {
    fn new(embedded: bool) -> Self {
        let mut state = FixedState::new(None, embedded.then(String::new), 7);
        for rank in 0..3 {
            let mut hello = hello(rank, 3, (rank + 1).into());
            hello.contact.as_mut().unwrap().address = format!("10.0.0.{}:1", rank + 1);
            state.hello(rank.into(), &hello, START);
        }
        Self { state, now: START }
    }

    /// Advances time while the `heard` ranks send heartbeats. Returns the faults sent to rank 0.
    fn pass(&mut self, seconds: u32, heard: &[u64]) -> Vec<String> {
        for _ in 0..10 * seconds {
            self.now += Duration::from_millis(100);
            for &session in heard {
                self.state.message(session, FromMember::Heartbeat(Heartbeat::default()), self.now);
            }
            self.state.tick(self.now);
        }
        faults(&mut self.state, 0)
    }
}

#[test]
fn a_coordinator_in_rank_0_that_hears_no_other_host_blames_rank_0() {
    let expected = "rank 0 is lost: it has heard no other host for 10s (ALLRAIL_HEARTBEAT_TIMEOUT)";
    assert_eq!(Hosts::new(true).pass(11, &[0]), [expected]);
    assert!(Hosts::new(true).pass(11, &[0, 1])[0].starts_with("rank 2 is lost"));
}

#[test]
fn a_coordinator_that_hears_nobody_waits_and_then_gives_all_a_whole_timeout() {
    let mut hosts = Hosts::new(false);
    assert!(hosts.pass(100, &[]).is_empty());
    assert!(hosts.pass(9, &[0]).is_empty());
    assert!(hosts.pass(2, &[0, 1])[0].starts_with("rank 2 is lost"));
}

#[test]
fn a_job_that_is_silent_as_a_whole_makes_way_for_a_new_one() {
    let mut hosts = Hosts::new(false);
    hosts.pass(9, &[]);
    assert!(refusal(&mut hosts.state, &hello(0, 2, 9)).is_some());
    hosts.pass(2, &[]);
    hosts.state.hello(99, &hello(0, 2, 9), hosts.now);
    assert!(matches!(sent(&mut hosts.state, 99)[0], ToMember::Welcome(_)));
}

#[test]
fn a_standalone_coordinator_that_is_cut_off_with_one_rank_blames_no_other() {
    let mut hosts = Hosts::new(false);
    hosts.state.addresses = vec!["10.0.0.1:29600".into()];
    assert!(hosts.pass(100, &[0]).is_empty());
    hosts.state.message(0, FromMember::Heartbeat(Heartbeat::default()), hosts.now);
    assert!(matches!(&sent(&mut hosts.state, 0)[..], [ToMember::Echo(echo)] if echo.silent == [0]));
}
