//! One member's state machine. It has no sockets or clock.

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
/// The same limit for a departure, and for a peer that seems lost but may have left. It is longer,
/// so that a busy coordinator does not make a departure look like a loss.
const DEPARTURE_LIMIT: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_millis(400);

/// A member's identity and timeouts.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Its rank.
    pub rank: Rank,
    /// The number of ranks.
    pub world_size: u32,
    /// Its incarnation and address.
    pub contact: Contact,
    /// The name of its job.
    pub job_name: String,
    /// The coordinator's address, for error messages.
    pub coordinator: String,
    /// How long a member may be silent.
    pub heartbeat_timeout: Timeout,
    /// Set in an elastic job, where the rank is a seat.
    pub application: Option<Application>,
    /// How long an elastic member waits for a coordinator that it needs: the start-up timeout.
    pub patience: Duration,
}

impl Setup {
    /// The first message of each stream, without the fields that depend on the job's progress.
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
    /// The coordinator has refused this member for good.
    Refused(String),
    /// Nothing listens at the coordinator's address.
    Absent(String),
    /// Any other failure.
    Broken(String),
    /// Another process took this member's seat before it joined an elastic job.
    Displaced,
}

/// The error of a member whose seat was taken: see [`Ending::Displaced`].
pub fn displaced() -> Error {
    Error::new(ErrorKind::Refused, "another member has taken its seat")
}

/// What the state machine asks its actor to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Open a stream that starts with this hello, replacing any other stream.
    Connect(Hello),
    /// Close the stream.
    Disconnect,
    /// Send this message on the stream.
    Send(Out),
    /// All ranks of a fixed job have joined, or an elastic job has given this member its seat.
    Admitted(View),
    /// A round has ended, with every member's part by rank. It is an error if the epoch ended
    /// first.
    Agreed(Result<Vec<Vec<u8>>, Error>),
    /// The awaited epoch has begun, in the job with this id.
    Entered(u64, Epoch),
    /// Whether the step that was voted on is committed.
    Decided(bool),
    /// What start-up is waiting for.
    Progress(String),
    /// Write this warning to the user's log.
    Warn(String),
    /// Pass this verdict to the other actors.
    Verdict(Verdict),
    /// Notify these peers, then pass the news to [`State::hear`].
    Tell(News, Vec<Member>),
    /// Ping this peer, and pass the answer to [`State::pinged`].
    Ping(Member),
    /// This member is out of the job: its departure has been announced, or the job has failed.
    Departed,
}

enum Link {
    Down { retry_at: Duration },
    Opening,
    Up,
}

/// What the member waits for: admission (number 0), a round of start-up, or a vote.
struct Round {
    number: u32,
    /// This member's contribution or vote, which is sent again on each new stream.
    part: Option<Out>,
    /// The verb for the timeout error, which reads "rank 2 never {task}".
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
    /// How many streams in a row were abandoned because the coordinator was silent.
    silent_streams: u32,
    /// Whether the coordinator's process has ended, or has refused or dismissed this member.
    is_orphaned: bool,
    hearing: silence::Hearing,
    /// The time of the latest input.
    now: Duration,
    welcome: Option<Welcome>,
    admitted: bool,
    /// For each rank, whether it is on this member's host. It is filled in only in a fixed job,
    /// once the peers' addresses are known. While it is empty, the member never pings or notifies
    /// peers.
    pub beside: Vec<bool>,
    /// Set in an elastic job.
    steps: Option<elastic::Steps>,
    streams: u64,
    round: Option<Round>,
    missing: Vec<Rank>,
    problem: String,
    /// This member's own news that the coordinator has not confirmed, and when to tell the peers.
    unconfirmed: Vec<(News, Option<Duration>)>,
    left: BTreeSet<Member>,
    over: bool,
    /// Why the job has failed.
    cause: Option<Error>,
    /// How long this process was suspended for, if it has only just woken up.
    pub just_suspended: Option<Duration>,
    /// For the actor to carry out, in order.
    pub actions: VecDeque<Action>,
}

impl State {
    /// A state machine that does nothing until [`join`](Self::join).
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

    /// Contributes to a round of start-up. Rounds count from 1 in each epoch.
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
        // Until it is admitted the member names no job, so a restarted coordinator accepts it.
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

    /// Handles a message from the current stream.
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
            // The coordinator missed a departure, and has failed the job by mistake.
            In::Notice(Notice { news: Some(news) }) if self.is_moot(&news) => {
                self.go_without_coordinator()
            }
            In::Notice(Notice { news: Some(news) }) => {
                // A coordinator in another process would have blamed this member had it dropped it.
                // So this member need not blame its own suspension.
                self.just_suspended.take_if(|_| self.setup.rank != 0);
                self.hear(news)
            }
            _ => {}
        }
    }

    /// Handles the end of the current stream.
    pub fn ended(&mut self, ending: Ending, now: Duration) {
        self.now = now;
        if matches!(ending, Ending::Absent(_) | Ending::Refused(_)) {
            self.is_orphaned = true;
            // The coordinator will confirm nothing, so tell the peers soon.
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

    /// Whether the coordinator runs in rank 0, and rank 0 has not left.
    fn needs_rank_0(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.embedded) && !self.left.contains(&0)
    }

    /// Fails the job with `error`, unless another cause comes first. In an elastic job, the error
    /// may end only the `epoch` in which it was found.
    pub fn report(&mut self, error: &Error, epoch: u32, now: Duration) {
        self.take_report(&Report::new(error.clone(), epoch), now);
    }

    /// Like [`report`](Self::report), for a fault whose only evidence may be silence.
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

    /// Leaves the job, having completed this many calls in each group. The coordinator gets at most
    /// half of `limit` to confirm that.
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

    /// Whether `news` reports as lost only members that have left, which is why their links closed.
    fn is_moot(&self, news: &News) -> bool {
        matches!(news, News::Fault(fault)
            if Error::from(fault).kind() == ErrorKind::RankLost && !fault.ranks.is_empty() && fault.ranks.iter().all(|rank| self.left.contains(rank)))
    }

    /// Applies a confirmed fault or departure, from the coordinator or a peer.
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

    /// The coordinator's fallback addresses, in addition to the one in the settings.
    pub fn coordinator_addresses(&self) -> Vec<String> {
        self.welcome.iter().flat_map(|welcome| welcome.others.clone()).collect()
    }

    /// Checks the deadlines.
    pub fn tick(&mut self, now: Duration) {
        if self.over {
            return;
        }
        self.now = now;
        // A stream that is tunnelled through other members may be dead though its first hop works.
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
