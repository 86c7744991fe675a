//! One member's decisions, with no sockets or clock.

mod elastic;
mod silence;

use allrail_actor::{Report, SILENCE_WARNING, Verdict};
use allrail_proto::coordinator_message::Body as In;
use allrail_proto::member_message::Body as Out;
use allrail_proto::notice::News;
use allrail_proto::{
    Application, Contact, Contribution, Departure, Epoch, Hello, Notice, View, Welcome,
};
use allrail_types::{Error, ErrorKind, GroupId, Member, Rank, Ranks, Timeout, stretch};
use allrail_wire::PROTOCOL_VERSION;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

/// How long the coordinator has to confirm news before the peers are told directly.
const CONFIRM_LIMIT: Duration = Duration::from_millis(250);
/// The same for a departure, and for a peer that seems lost but may have left. A busy coordinator must
/// not turn the one into the other.
const DEPARTURE_LIMIT: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_millis(400);

/// Who a member is.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Its rank.
    pub rank: Rank,
    /// The number of ranks.
    pub world_size: u32,
    /// Its incarnation and address.
    pub contact: Contact,
    /// What its job is called.
    pub job_name: String,
    /// The coordinator's address, for messages.
    pub coordinator: String,
    /// How long a member may be silent.
    pub heartbeat_timeout: Timeout,
    /// Set in an elastic job, where the rank is a seat.
    pub application: Option<Application>,
    /// How long such a member may need its coordinator in vain.
    pub patience: Duration,
}

impl Setup {
    /// What its streams start with, but for what it has heard so far.
    pub fn hello(&self) -> Hello {
        Hello {
            protocol_version: PROTOCOL_VERSION,
            job_name: self.job_name.clone(),
            rank: self.rank,
            world_size: self.world_size,
            contact: Some(self.contact.clone()),
            heartbeat_timeout_ms: self.heartbeat_timeout.time.as_millis() as u64,
            application: self.application.clone().map(|application| Application {
                has_explicit_timeout: self.heartbeat_timeout.is_explicit,
                startup_timeout_ms: self.patience.as_millis() as u64,
                ..application
            }),
            ..Hello::default()
        }
    }
}

/// How a stream to the coordinator ended, or failed to start.
#[derive(Clone, Debug)]
pub enum Ending {
    /// The coordinator will not have this member.
    Refused(String),
    /// Nobody listens there.
    Absent(String),
    /// Anything else.
    Broken(String),
    /// Another has taken its seat before it came into an elastic job.
    Displaced,
}

/// What a member fails with at [`Ending::Displaced`].
pub fn displaced() -> Error {
    Error::new(ErrorKind::Refused, "another member has taken its seat")
}

/// What the state needs done.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Open a stream that starts with this, in place of any other.
    Connect(Hello),
    /// Close the stream.
    Disconnect,
    /// Send this on it.
    Send(Out),
    /// A fixed job is whole, or an elastic one has given this member its seat.
    Admitted(View),
    /// A round has ended, with every member's part by rank or else with its epoch.
    Agreed(Result<Vec<Vec<u8>>, Error>),
    /// The epoch that was waited for has come, in the job with this id.
    Entered(u64, Epoch),
    /// Whether the step that was voted on is committed.
    Decided(bool),
    /// What start-up is waiting for.
    Progress(String),
    /// For the user's log.
    Warn(String),
    /// For the other actors.
    Verdict(Verdict),
    /// Notify these peers, then pass the news to [`State::hear`].
    Tell(News, Vec<Member>),
    /// Ping this peer, and pass the answer to [`State::pinged`].
    Ping(Member),
    /// This member's leaving is known.
    Departed,
}

enum Link {
    Down { retry_at: Duration },
    Opening,
    Up,
}

struct Round {
    number: u32,
    /// Sent again on each new stream.
    part: Option<Out>,
    /// What the missing ranks have not done.
    task: &'static str,
    timeout: Duration,
    since: Duration,
}

/// One member's side of the protocol.
pub struct State {
    setup: Setup,
    link: Link,
    retry_after: Duration,
    /// When the coordinator last spoke, or the stream was opened.
    opened_or_heard: Duration,
    /// How many streams in a row it has given up for their silence.
    silent_streams: u32,
    /// Whether the coordinator's process has ended, or will not have this member.
    is_orphaned: bool,
    hearing: silence::Hearing,
    /// The time of its latest input.
    now: Duration,
    welcome: Option<Welcome>,
    admitted: bool,
    /// By rank, whether it is on this member's host. Empty unless it can reach its peers, and is to turn to
    /// them when the coordinator is away.
    pub beside: Vec<bool>,
    /// What a member of an elastic job knows besides.
    steps: Option<elastic::Steps>,
    streams: u64,
    round: Option<Round>,
    missing: Vec<Rank>,
    problem: String,
    /// News of this member's own that is not confirmed yet, and when to tell the peers.
    unconfirmed: Vec<(News, Option<Duration>)>,
    left: BTreeSet<Member>,
    over: bool,
    /// Why the job has failed.
    cause: Option<Error>,
    /// How long this process was suspended for, if it has only just woken up.
    pub just_suspended: Option<Duration>,
    /// For its owner to carry out, in order.
    pub actions: VecDeque<Action>,
}

impl State {
    /// It does nothing until [`join`](Self::join).
    pub fn new(setup: Setup) -> Self {
        Self {
            steps: setup.application.as_ref().map(|_| Default::default()),
            beside: Vec::new(),
            streams: 0,
            setup,
            link: Link::Down { retry_at: Duration::MAX },
            retry_after: FIRST_RETRY,
            opened_or_heard: Duration::ZERO,
            silent_streams: 0,
            is_orphaned: false,
            hearing: Default::default(),
            now: Duration::ZERO,
            welcome: None,
            admitted: false,
            round: None,
            missing: Vec::new(),
            problem: "it does not answer".into(),
            unconfirmed: Vec::new(),
            left: BTreeSet::new(),
            over: false,
            cause: None,
            just_suspended: None,
            actions: VecDeque::new(),
        }
    }

    /// Asks for a seat.
    pub fn join(&mut self, timeout: Duration, now: Duration) {
        self.begin(Round { number: 0, part: None, task: "came", timeout, since: now });
        self.connect(now);
    }

    /// Contributes to a round of start-up. Those count from 1 in each epoch.
    pub fn contribute(
        &mut self,
        part: Contribution,
        task: &'static str,
        timeout: Duration,
        now: Duration,
    ) {
        if let Some(error) = self.end_of(part.epoch) {
            return self.actions.push_back(Action::Agreed(Err(error)));
        }
        let number = part.round;
        let part = Some(Out::Contribution(part));
        self.begin(Round { number, part, task, timeout, since: now });
    }

    fn begin(&mut self, round: Round) {
        round.part.iter().for_each(|part| self.send(part.clone()));
        self.round = Some(round);
        self.missing.clear();
    }

    fn connect(&mut self, now: Duration) {
        self.link = Link::Opening;
        self.opened_or_heard = now;
        self.streams += 1;
        let mut hello = Hello { stream: self.streams, ..self.setup.hello() };
        // Before the view there is nothing to return to, and a restarted coordinator will do.
        hello.job =
            self.welcome.as_ref().filter(|_| self.admitted).map_or(0, |welcome| welcome.job);
        if let Some((application, steps)) = hello.application.as_mut().zip(self.steps.as_ref()) {
            application.epoch = steps.epoch.number;
            application.step = steps.epoch.step;
        }
        self.actions.push_back(Action::Connect(hello));
    }

    fn send(&mut self, message: Out) {
        if let Link::Up = self.link {
            self.actions.push_back(Action::Send(message));
        }
    }

    /// Takes a message from the present stream.
    pub fn message(&mut self, message: In, now: Duration) {
        self.now = now;
        self.opened_or_heard = now;
        self.hear_coordinator(now);
        let current = self.round.as_ref().map(|round| round.number);
        match message {
            In::Welcome(welcome) => {
                self.link = Link::Up;
                self.welcome = Some(welcome);
                self.retry_after = FIRST_RETRY;
                self.silent_streams = 0;
                self.is_orphaned = false;
                self.beat(now);
                let part = self.round.as_ref().and_then(|round| round.part.clone());
                part.into_iter().for_each(|part| self.send(part));
                self.resume();
                self.unconfirmed
                    .clone()
                    .into_iter()
                    .for_each(|(news, _)| self.send(Out::Notice(news.into())));
            }
            In::Echo(echo) => self.take_echo(echo, now),
            In::Epoch(epoch) => self.enter(epoch),
            In::Commit(commit) => self.count(commit.step),
            In::Waiting(waiting) if waiting.present > 0 => self.show_queue(waiting.present),
            In::Waiting(waiting) if current == Some(waiting.round) => {
                self.missing = waiting.missing;
                self.actions
                    .push_back(Action::Progress(format!("waiting for {}", Ranks(&self.missing))));
            }
            In::View(view) if current == Some(0) => {
                self.round = None;
                self.admitted = true;
                self.actions.push_back(Action::Admitted(view));
            }
            In::Outcome(outcome) if current == Some(outcome.round) => {
                self.round = None;
                self.actions.push_back(Action::Agreed(Ok(outcome.values)));
            }
            // The coordinator missed a departure, and has given the job up for it.
            In::Notice(Notice { news: Some(news) }) if self.is_moot(&news) => {
                self.go_without_coordinator()
            }
            In::Notice(Notice { news: Some(news) }) => {
                // A coordinator elsewhere would have named this member, had it given up on it.
                self.just_suspended.take_if(|_| self.setup.rank != 0);
                self.hear(news)
            }
            _ => {}
        }
    }

    /// The present stream has ended.
    pub fn ended(&mut self, ending: Ending, now: Duration) {
        self.now = now;
        if matches!(ending, Ending::Absent(_) | Ending::Refused(_)) {
            self.is_orphaned = true;
            // It will confirm nothing.
            let soon = now + stretch(CONFIRM_LIMIT, self.round_trip());
            let deadlines = self.unconfirmed.iter_mut().filter_map(|(_, at)| at.as_mut());
            deadlines.for_each(|at| *at = soon.min(*at));
        }
        let Setup { rank, coordinator, .. } = &self.setup;
        match ending {
            _ if self.over => {}
            Ending::Displaced => self.fail(displaced()),
            Ending::Refused(reason) if self.welcome.is_none() || self.steps.is_some() => {
                let message =
                    format!("the coordinator at {coordinator} refused rank {rank}: {reason}");
                self.fail(Error::blaming(ErrorKind::Refused, &[*rank], message));
            }
            Ending::Refused(_) if self.admitted && !self.needs_rank_0() => {
                self.go_without_coordinator()
            }
            // Every member finds this out for itself, so nobody needs telling.
            Ending::Absent(_) if self.needs_rank_0() => {
                let error = Error::lost(0, "its process ended without closing its communicator");
                self.fail(error)
            }
            Ending::Refused(problem) | Ending::Absent(problem) | Ending::Broken(problem) => {
                self.link = Link::Down { retry_at: now + self.retry_after };
                self.retry_after = (2 * self.retry_after).min(LAST_RETRY);
                self.actions.push_back(Action::Disconnect);
                self.actions.push_back(Action::Progress(format!(
                    "waiting for the coordinator at {coordinator}: {problem}"
                )));
                self.problem = problem;
            }
        }
    }

    fn go_without_coordinator(&mut self) {
        self.link = Link::Down { retry_at: Duration::MAX };
        self.is_orphaned = true;
        self.actions.push_back(Action::Disconnect);
    }

    /// Whether the coordinator lives in a rank that is still in the job.
    fn needs_rank_0(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.embedded) && !self.left.contains(&0)
    }

    /// Ends the job for `error`, unless another cause gets there first. An elastic job may only end
    /// the `epoch` in which that was found.
    pub fn report(&mut self, error: &Error, epoch: u32, now: Duration) {
        self.take_report(&Report::new(error.clone(), epoch), now);
    }

    /// [`report`](Self::report), for one that may rest only on silence.
    pub fn take_report(&mut self, Report { error, epoch, is_silence }: &Report, now: Duration) {
        if *is_silence && self.steps.is_some() {
            return self.report_silence(error, *epoch, now);
        }
        let rank = self.setup.rank;
        let own = (error.kind() == ErrorKind::System)
            .then(|| Error::blaming(ErrorKind::System, &[rank], format!("rank {rank}: {error}")));
        let error = own.as_ref().unwrap_or(error);
        if self.survives(error, *epoch) {
            return;
        }
        let fault = News::Fault(error.into());
        if !self.unconfirmed.iter().any(|(news, _)| matches!(news, News::Fault(_)))
            && !self.is_moot(&fault)
        {
            let may_have_left = error.kind() == ErrorKind::RankLost && !self.is_orphaned;
            let wait = if may_have_left { DEPARTURE_LIMIT } else { CONFIRM_LIMIT };
            self.announce(fault, now + stretch(wait, self.round_trip()));
        }
    }

    /// Leaves, having completed this many calls in each group. The coordinator gets at most half of `limit`.
    pub fn leave(&mut self, tally: Vec<(GroupId, u64)>, limit: Duration, now: Duration) {
        let calls = tally.into_iter().map(|(group, calls)| (group.0, calls)).collect();
        // With no stream, no fault can overtake a departure, so there is nothing to wait for.
        let wait = match self.link {
            Link::Up => stretch(DEPARTURE_LIMIT, self.round_trip()).min(limit / 2),
            _ => Duration::ZERO,
        };
        self.announce(News::Departure(Departure { member: self.setup.rank, calls }), now + wait);
        self.tick(now);
    }

    fn announce(&mut self, news: News, tell_at: Duration) {
        if !self.over {
            self.send(Out::Notice(news.clone().into()));
            self.unconfirmed.push((news, Some(tell_at)));
        }
    }

    /// Whether `news` only blames members that have left, whose links closed for that reason.
    fn is_moot(&self, news: &News) -> bool {
        matches!(news, News::Fault(fault)
            if Error::from(fault).kind() == ErrorKind::RankLost && !fault.ranks.is_empty() && fault.ranks.iter().all(|rank| self.left.contains(rank)))
    }

    /// Takes settled news, from the coordinator or a peer.
    pub fn hear(&mut self, news: News) {
        match news {
            _ if self.over || self.is_moot(&news) => {}
            News::Fault(fault) => self.fail(Error::from(&fault)),
            News::Departure(Departure { member, .. }) if member == self.setup.rank => self.end(),
            News::Departure(Departure { member, calls }) => {
                if member < self.setup.world_size && self.left.insert(member) {
                    let unconfirmed = std::mem::take(&mut self.unconfirmed);
                    self.unconfirmed =
                        unconfirmed.into_iter().filter(|(news, _)| !self.is_moot(news)).collect();
                    let tally =
                        calls.into_iter().map(|(group, calls)| (GroupId(group), calls)).collect();
                    self.actions.push_back(Action::Verdict(Verdict::Left(member, tally)));
                }
            }
        }
    }

    fn fail(&mut self, error: Error) {
        let error = self.take_blame(error, self.now);
        // Repeating the cause keeps the coordinator from blaming this member for hanging up.
        self.send(self.last_words(&error));
        self.cause = Some(error.clone());
        self.actions.push_back(Action::Verdict(Verdict::Failed(error)));
        self.end();
    }

    fn end(&mut self) {
        self.over = true;
        self.actions.extend([Action::Disconnect, Action::Departed]);
    }

    /// Those beside the one that the settings give.
    pub fn coordinator_addresses(&self) -> Vec<String> {
        self.welcome.iter().flat_map(|welcome| welcome.others.clone()).collect()
    }

    /// Looks at the deadlines.
    pub fn tick(&mut self, now: Duration) {
        if self.over {
            return;
        }
        self.now = now;
        // A stream through other members may be dead though its first step is not.
        let patience = SILENCE_WARNING.min(self.setup.heartbeat_timeout.time);
        let patience = stretch(patience, self.round_trip()) * (1 << self.silent_streams.min(3));
        match self.link {
            Link::Down { retry_at } if now >= retry_at => self.connect(now),
            Link::Opening | Link::Up if now - self.opened_or_heard >= patience => {
                self.silent_streams += 1;
                self.ended(Ending::Broken("it does not answer".into()), now)
            }
            _ => {}
        }
        self.watch_silence(now);
        if self.steps.is_some() {
            self.watch_steps(now);
        } else if let Some(round) = self.round.take_if(|round| now - round.since >= round.timeout) {
            self.time_out(&round, now);
        }
        self.tell_peers(now);
    }

    fn tell_peers(&mut self, now: Duration) {
        for (news, tell_at) in &mut self.unconfirmed {
            if tell_at.take_if(|at| now >= *at).is_none() {
                continue;
            }
            let lost = match &*news {
                News::Fault(fault) if Error::from(fault).kind() == ErrorKind::RankLost => {
                    &fault.ranks[..]
                }
                _ => &[],
            };
            let peers = (0..self.beside.len() as Member).filter(|peer| {
                *peer != self.setup.rank && !self.left.contains(peer) && !lost.contains(peer)
            });
            self.actions.push_back(Action::Tell(news.clone(), peers.collect()));
        }
    }

    fn time_out(&mut self, round: &Round, now: Duration) {
        let prefix = format!("start-up timed out after {:?}", round.timeout);
        if matches!(self.link, Link::Up) && !self.missing.is_empty() {
            let message = format!(
                "{prefix}: {} never {} (ALLRAIL_STARTUP_TIMEOUT)",
                Ranks(&self.missing),
                round.task
            );
            return self.report(
                &Error::blaming(ErrorKind::Timeout, &self.missing, message),
                0,
                now,
            );
        }
        let Setup { coordinator, .. } = &self.setup;
        let message = format!(
            "{prefix}: no word from the coordinator at {coordinator}: {} (ALLRAIL_STARTUP_TIMEOUT)",
            self.problem
        );
        self.announce(News::Fault((&Error::new(ErrorKind::Timeout, message)).into()), now);
    }
}
