//! Cases that a short run of the simulator reaches too seldom.

use super::{DurableState, ElasticState, FromMember, ToMember};
use crate::action::Action;
use allrail_proto::{Application, Contact, Empty, Heartbeat, Hello, Trouble, Vote};
use allrail_types::MemberNames;
use std::time::Duration;

#[test]
fn one_that_waits_is_told_again_of_a_failure_that_its_last_stream_may_have_lost() {
    let mut state = ElasticState::new(DurableState::default(), 7);
    let now = Duration::ZERO;
    let application = Application { name: "a".into(), min_size: 2, ..Application::default() };
    let contact = Contact { incarnation: 1, address: "127.0.0.1:1".into(), ..Contact::default() };
    let hello = Hello {
        protocol_version: allrail_wire::PROTOCOL_VERSION,
        world_size: 2,
        contact: Some(contact),
        application: Some(application),
        heartbeat_timeout_ms: 10_000,
        ..Hello::default()
    };
    for stream in [1, 2] {
        state.hello(stream, &Hello { stream, ..hello.clone() }, now);
        state.message(stream, FromMember::Readiness(Empty {}), now);
        state.fail(&MemberNames::RANKS.lost(1, "it is gone"));
        let is_told =
            |action| matches!(action, Action::Send(to, ToMember::Notice(_)) if to == stream);
        assert!(state.actions.drain(..).any(is_told), "on stream {stream}");
    }
}

/// A job of two members, which needs `min_size`.
struct Pair {
    state: ElasticState,
    min_size: u32,
    now: Duration,
}

impl Pair {
    fn new(min_size: u32) -> Self {
        let mut this = Self {
            state: ElasticState::new(DurableState::default(), 7),
            min_size,
            now: Duration::ZERO,
        };
        for rank in 0..2 {
            this.state.hello(rank.into(), &this.hello(rank), this.now);
            this.state.message(rank.into(), FromMember::Readiness(Empty {}), this.now);
        }
        this
    }

    fn hello(&self, rank: u32) -> Hello {
        let application = Application {
            name: rank.to_string(),
            min_size: self.min_size,
            expected_size: 2,
            startup_timeout_ms: 600_000,
            ..Application::default()
        };
        let incarnation = u64::from(rank) + 1;
        let address = "127.0.0.1:1".into();
        Hello {
            protocol_version: allrail_wire::PROTOCOL_VERSION,
            rank: rank % 2,
            world_size: 2,
            contact: Some(Contact { incarnation, address, ..Contact::default() }),
            application: Some(application),
            heartbeat_timeout_ms: 10_000,
            ..Hello::default()
        }
    }

    /// Advances time while the `heard` members send heartbeats. Returns how many members are left.
    fn pass(&mut self, seconds: u32, heard: &[u64]) -> usize {
        for _ in 0..10 * seconds {
            self.now += Duration::from_millis(100);
            for &session in heard {
                self.state.message(session, FromMember::Heartbeat(Heartbeat::default()), self.now);
            }
            self.state.tick(self.now);
        }
        self.state.roster().unwrap().members.len()
    }
}

#[test]
fn a_silent_member_is_dropped_after_the_timeout_only_if_the_job_can_go_on() {
    let mut spare = Pair::new(1);
    assert_eq!([spare.pass(9, &[0]), spare.pass(1, &[0])], [2, 1]);
    let mut needed = Pair::new(2);
    assert_eq!([needed.pass(599, &[0]), needed.pass(2, &[0])], [2, 1]);
}

#[test]
fn after_an_outage_the_first_to_be_heard_does_not_outvote_the_rest() {
    let mut job = Pair::new(1);
    assert_eq!([job.pass(60, &[]), job.pass(9, &[0]), job.pass(60, &[0, 1])], [2, 2, 2]);
}

#[test]
fn a_silent_member_gives_its_seat_up_to_one_that_asks_for_it() {
    let mut job = Pair::new(2);
    job.pass(60, &[0]);
    let seat = (0..12).find_map(|_| {
        job.pass(1, &[0]);
        job.state.reserve(&job.hello(2), job.now).ok()
    });
    assert_eq!(seat, Some(1));
}

#[test]
fn a_commit_clears_a_member_that_was_reported_only_as_silent() {
    let cases: [(&[bool], _, _); _] = [
        (&[true], false, 1),
        (&[true], true, 2),
        (&[true, false], true, 1),
        (&[false, true], true, 1),
    ];
    for (reports, commits, left) in cases {
        let mut job = Pair::new(1);
        for &is_silence in reports {
            let fault = Some((&MemberNames::RANKS.lost(1, "there is no path")).into());
            let report = Trouble { epoch: 1, fault, is_silence };
            job.state.message(0, FromMember::Trouble(report), job.now);
        }
        if commits {
            job.commit_first_step();
        }
        assert_eq!(job.pass(2, &[0, 1]), left, "{reports:?}");
    }
}

const LEASE: Duration = Duration::from_secs(300);

impl Pair {
    fn commit_first_step(&mut self) {
        for session in 0..2 {
            let vote = Vote { epoch: 1, approve: true, ..Vote::default() };
            self.state.message(session, FromMember::Vote(vote), self.now);
        }
    }

    /// A job with checkpoints whose record has one step, and whose coordinator has been replaced.
    fn taken_over() -> Self {
        let mut this = Self::new(1);
        this.commit_first_step();
        let mut record = this.state.durable.clone();
        record.terms.insert("ALLRAIL_CHECKPOINTS".into(), String::new());
        this.state = ElasticState::take_over(record, 8, 2, LEASE);
        this
    }

    /// Returns whether the member is admitted.
    fn reconnect(&mut self, rank: u32, term: u32, step: u64, has_approved: bool) -> bool {
        let mut hello = Hello { job: self.state.durable.job, ..self.hello(rank) };
        hello.application =
            hello.application.map(|own| Application { epoch: 1, term, step, has_approved, ..own });
        self.state.hello(rank.into(), &hello, self.now);
        self.state.has_session(rank.into())
    }
}

#[test]
fn a_takeover_learns_the_number_of_steps_only_from_a_member_that_knows_its_term() {
    let mut job = Pair::taken_over();
    assert!(!job.reconnect(0, 1, 40, false) && !job.reconnect(0, 3, 40, false));
    assert!(job.state.actions.contains(&Action::Send(0, ToMember::Term(2))));
    assert!(job.reconnect(0, 2, 41, false));
    assert_eq!(job.state.durable.step, 41);
}

#[test]
fn a_step_in_doubt_is_committed_unless_a_member_shows_that_nobody_has() {
    for (other, steps) in [((40, true), 41), ((40, false), 40), ((39, true), 40), ((41, true), 41)]
    {
        let mut job = Pair::taken_over();
        assert!(!job.reconnect(0, 2, 40, true));
        assert!(job.reconnect(1, 2, other.0, other.1));
        assert_eq!(job.state.durable.step, steps, "{other:?}");
    }
    let mut job = Pair::taken_over();
    while !job.reconnect(0, 2, 40, true) {
        assert_eq!(job.state.durable.step, 40);
        job.pass(1, &[]);
    }
    assert_eq!((job.pass(0, &[]), job.state.durable.step, job.now.as_secs()), (1, 41, 10));
}

#[test]
fn a_takeover_that_hears_no_member_admits_nobody_until_the_rivals_lease_has_ended() {
    let mut job = Pair::taken_over();
    let mut newcomer = job.hello(2);
    newcomer.application.as_mut().unwrap().terms = job.state.durable.terms.clone();
    while job.state.reserve(&newcomer, job.now).is_err() {
        job.pass(1, &[]);
    }
    assert_eq!(job.now, LEASE);
}

#[test]
fn silent_members_are_replaceable_unless_they_alone_have_the_state() {
    let mut job = Pair::new(2);
    job.commit_first_step();
    job.pass(11, &[0]);
    assert_eq!(job.state.replaceable(), ["1"]);
    job.pass(11, &[]);
    assert!(job.state.replaceable().is_empty());
}
