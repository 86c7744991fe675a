//! One member's state machine. It has no sockets or clock.

mod elastic;
mod news;
mod shrink;
mod silence;

use allrail_actor::{JobChange, SILENCE_WARNING};
use allrail_proto::coordinator_message::Body as FromCoordinator;
use allrail_proto::member_message::Body as ToCoordinator;
use allrail_proto::notice::News;
use allrail_proto::{
    Application, Contact, Contribution, Epoch, Hello, Notice, Trouble, View, Welcome,
};
use allrail_types::{Error, ErrorKind, Member, MemberNames, Rank, Timeout, stretch};
use allrail_wire::PROTOCOL_VERSION;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_millis(400);

/// A member's identity and timeouts.
#[derive(Clone, Debug)]
pub struct MembershipConfig {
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
    pub startup_timeout: Duration,
    /// What messages call the members.
    pub names: MemberNames,
}

impl MembershipConfig {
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
                startup_timeout_ms: self.startup_timeout.as_millis() as u64,
                ..application
            }),
            ..Hello::default()
        }
    }
}

/// How a stream to the coordinator ended, or failed to start.
#[derive(Clone, Debug)]
pub enum StreamEnd {
    /// The coordinator has refused this member for good.
    Refused(String),
    /// Nothing listens at the coordinator's address.
    Absent(String),
    /// Any other failure.
    Broken(String),
    /// Another process took this member's seat before it joined an elastic job.
    Displaced,
}

/// The error of a member whose seat was taken: see [`StreamEnd::Displaced`].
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
    Send(ToCoordinator),
    /// All ranks of a fixed job have joined, or an elastic job has given this member its seat.
    Admitted(View),
    /// A round has ended, with every member's part by rank. It fails if the epoch ended first.
    RoundEnded(Result<Vec<Vec<u8>>, Error>),
    /// The awaited epoch has begun, in the job with this id.
    Entered(u64, Epoch),
    /// Whether the step that was voted on is committed.
    Decided(bool),
    /// What start-up is waiting for.
    Progress(String),
    /// Write this warning to the user's log.
    Warn(String),
    /// Pass this change to the other actors.
    JobChange(JobChange),
    /// Notify these peers, then pass the news to [`MembershipState::apply_news`].
    Notify(News, Vec<Member>),
    /// Ping this peer, and pass the answer to [`MembershipState::pinged`].
    Ping(Member),
    /// This member is out of the job: its departure has been announced, or the job has failed.
    Departed,
}

enum StreamState {
    Down { retry_at: Duration },
    Opening,
    Up,
}

/// What the member waits for: admission (number 0), a round of start-up, or a vote.
struct Round {
    number: u32,
    /// This member's contribution or vote, which is sent again on each new stream.
    part: Option<ToCoordinator>,
    /// The verb for the timeout error, which reads "rank 2 never {task}".
    task: &'static str,
    timeout: Duration,
    since: Duration,
}

/// What only a member of an elastic job knows.
#[derive(Default)]
struct ElasticProgress {
    /// The latest epoch, with the latest count of committed steps.
    epoch: Epoch,
    /// Why the previous epoch ended.
    cause: Option<Error>,
    /// The lowest acceptable epoch, while the member waits for one.
    wanted: Option<u32>,
    /// What that wait is for, in words.
    waiting_for: String,
    /// The reported faults that no new epoch has resolved yet.
    fault_reports: Vec<Trouble>,
    /// The latest term of a coordinator that the member has been told of.
    term: u32,
    retiring: bool,
    is_change_planned: bool,
    /// Since when the member has needed the coordinator and had no stream to it.
    blocked_since: Option<Duration>,
}

/// What a member has learnt from heartbeats and pings.
#[derive(Default)]
struct Heartbeats {
    /// When the coordinator last spoke, and since when it has done so without a long gap.
    heard: Duration,
    steady_since: Duration,
    next_heartbeat_at: Duration,
    /// This member's round trip to the coordinator. The estimate rises at once, and falls slowly.
    own_round_trip: Option<Duration>,
    /// The job's longest round trip.
    round_trip: Duration,
    /// The peer that is watched while there is no coordinator, and when it last answered.
    watched: Option<(Member, Duration)>,
    /// When each peer that was pinged last answered, and whether it heard the coordinator then.
    answers: BTreeMap<Member, (Duration, bool)>,
    /// The ranks that were silent at the latest check.
    silent: BTreeSet<Member>,
}

/// One member's side of the protocol.
pub struct MembershipState {
    config: MembershipConfig,
    stream: StreamState,
    retry_after: Duration,
    /// When the coordinator last spoke, or the stream was opened.
    opened_or_heard: Duration,
    /// How many streams in a row were abandoned because the coordinator was silent.
    silent_streams: u32,
    /// Whether the coordinator's process has ended, or has refused or dismissed this member.
    has_no_coordinator: bool,
    heartbeats: Heartbeats,
    /// The time of the latest input.
    now: Duration,
    welcome: Option<Welcome>,
    admitted: bool,
    /// For each rank, whether it is on this member's host. It is filled in only in a fixed job,
    /// once the peers' addresses are known. While it is empty, no peer is pinged or notified.
    pub same_host: Vec<bool>,
    /// Set in an elastic job.
    elastic: Option<ElasticProgress>,
    streams: u64,
    round: Option<Round>,
    missing: Vec<Rank>,
    problem: String,
    /// This member's own news that the coordinator has not confirmed, and when to tell the peers.
    unconfirmed: Vec<(News, Option<Duration>)>,
    /// The first fault that came while a lost rank was unconfirmed. It may only follow from that
    /// loss, so it is reported if the rank turns out to have left.
    held_fault: Option<News>,
    left: BTreeSet<Member>,
    has_ended: bool,
    /// Why the job has failed.
    cause: Option<Error>,
    /// How long this process was suspended for, if it has only just woken up.
    pub just_suspended: Option<Duration>,
    /// For the actor to carry out, in order.
    pub actions: VecDeque<Action>,
}

impl MembershipState {
    /// A state machine that does nothing until [`join`](Self::join).
    pub fn new(config: MembershipConfig) -> Self {
        Self {
            elastic: config.application.as_ref().map(|_| Default::default()),
            same_host: Vec::new(),
            streams: 0,
            config,
            stream: StreamState::Down { retry_at: Duration::MAX },
            retry_after: FIRST_RETRY,
            opened_or_heard: Duration::ZERO,
            silent_streams: 0,
            has_no_coordinator: false,
            heartbeats: Default::default(),
            now: Duration::ZERO,
            welcome: None,
            admitted: false,
            round: None,
            missing: Vec::new(),
            problem: "it does not answer".into(),
            unconfirmed: Vec::new(),
            held_fault: None,
            left: BTreeSet::new(),
            has_ended: false,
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
            return self.actions.push_back(Action::RoundEnded(Err(error)));
        }
        let number = part.round;
        let part = Some(ToCoordinator::Contribution(part));
        self.begin(Round { number, part, task, timeout, since: now });
    }

    fn begin(&mut self, round: Round) {
        round.part.iter().for_each(|part| self.send(part.clone()));
        self.round = Some(round);
        self.missing.clear();
    }

    fn connect(&mut self, now: Duration) {
        self.stream = StreamState::Opening;
        self.opened_or_heard = now;
        self.streams += 1;
        let mut hello = Hello { stream: self.streams, ..self.config.hello() };
        // Until it is admitted the member names no job, so a restarted coordinator accepts it.
        hello.job =
            self.welcome.as_ref().filter(|_| self.admitted).map_or(0, |welcome| welcome.job);
        if let Some((application, elastic)) = hello.application.as_mut().zip(self.elastic.as_ref())
        {
            application.epoch = elastic.epoch.number;
            application.step = elastic.epoch.step;
            application.term = elastic.term;
            application.has_approved = matches!(
                self.round.as_ref().and_then(|round| round.part.as_ref()),
                Some(ToCoordinator::Vote(vote)) if vote.approve && !vote.last
            );
        }
        self.actions.push_back(Action::Connect(hello));
    }

    fn send(&mut self, message: ToCoordinator) {
        if let StreamState::Up = self.stream {
            self.actions.push_back(Action::Send(message));
        }
    }

    /// Handles a message from the current stream.
    pub fn message(&mut self, message: FromCoordinator, now: Duration) {
        self.now = now;
        self.opened_or_heard = now;
        self.note_coordinator_heard(now);
        let current = self.round.as_ref().map(|round| round.number);
        match message {
            FromCoordinator::Welcome(welcome) => {
                self.stream = StreamState::Up;
                self.welcome = Some(welcome);
                self.retry_after = FIRST_RETRY;
                self.silent_streams = 0;
                self.has_no_coordinator = false;
                self.send_heartbeat(now);
                let part = self.round.as_ref().and_then(|round| round.part.clone());
                part.into_iter().for_each(|part| self.send(part));
                self.resend_elastic();
                for (news, _) in self.unconfirmed.clone() {
                    self.send(ToCoordinator::Notice(news.into()));
                }
            }
            FromCoordinator::Term(term) => {
                self.elastic.iter_mut().for_each(|elastic| elastic.term = term.max(elastic.term));
                self.retry_after = FIRST_RETRY;
            }
            FromCoordinator::Echo(echo) => self.handle_echo(echo, now),
            FromCoordinator::Epoch(epoch) => self.enter_epoch(epoch),
            FromCoordinator::Commit(commit) => self.handle_commit(commit),
            FromCoordinator::Waiting(waiting) if waiting.present > 0 => {
                self.show_admission_wait(waiting.present)
            }
            FromCoordinator::Waiting(waiting) if current == Some(waiting.round) => {
                self.missing = waiting.missing;
                self.actions.push_back(Action::Progress(format!(
                    "waiting for {}",
                    self.config.names.many(&self.missing)
                )));
            }
            FromCoordinator::View(view) if current == Some(0) => {
                self.round = None;
                self.admitted = true;
                self.actions.push_back(Action::Admitted(view));
            }
            FromCoordinator::Outcome(outcome) if current == Some(outcome.round) => {
                self.round = None;
                self.actions.push_back(Action::RoundEnded(Ok(outcome.by_rank())));
            }
            // The coordinator missed a departure, and has failed the job by mistake.
            FromCoordinator::Notice(Notice { news: Some(news), .. })
                if self.blames_only_leavers(&news) =>
            {
                self.go_without_coordinator()
            }
            FromCoordinator::Notice(Notice { news: Some(news), .. }) => {
                // A coordinator in another process would have blamed this member had it dropped it.
                // So this member need not blame its own suspension.
                self.just_suspended.take_if(|_| self.config.rank != 0);
                self.apply_news(news)
            }
            _ => {}
        }
    }

    /// Handles the end of the current stream.
    pub fn ended(&mut self, end: StreamEnd, now: Duration) {
        self.now = now;
        if matches!(end, StreamEnd::Absent(_) | StreamEnd::Refused(_)) {
            self.has_no_coordinator = true;
            self.notify_soon(now);
        }
        let MembershipConfig { rank, coordinator, .. } = &self.config;
        match end {
            _ if self.has_ended => {}
            StreamEnd::Displaced => self.fail(displaced()),
            StreamEnd::Refused(reason) if self.welcome.is_none() || self.elastic.is_some() => {
                let message = format!(
                    "the coordinator at {coordinator} refused {}: {reason}",
                    self.config.names.one(*rank)
                );
                self.fail(Error::blaming(ErrorKind::Refused, &[*rank], message));
            }
            StreamEnd::Refused(_) if self.admitted && !self.is_coordinator_in_rank_0() => {
                self.go_without_coordinator()
            }
            // Every member finds this out for itself, so nobody needs telling.
            StreamEnd::Absent(_) if self.is_coordinator_in_rank_0() && !self.is_leaving() => {
                let error =
                    self.config.names.lost(0, "its process ended without closing its communicator");
                self.fail(error)
            }
            StreamEnd::Refused(problem)
            | StreamEnd::Absent(problem)
            | StreamEnd::Broken(problem) => {
                self.stream = StreamState::Down { retry_at: now + self.retry_after };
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
        self.stream = StreamState::Down { retry_at: Duration::MAX };
        self.has_no_coordinator = true;
        self.actions.push_back(Action::Disconnect);
    }

    /// Whether the coordinator runs in rank 0, and rank 0 has not left.
    fn is_coordinator_in_rank_0(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.embedded) && !self.left.contains(&0)
    }

    fn fail(&mut self, error: Error) {
        let error = self.blame_self_if_dropped(error, self.now);
        // Repeating the cause keeps the coordinator from blaming this member for hanging up.
        self.send(self.failure_message(&error));
        self.cause = Some(error.clone());
        self.actions.push_back(Action::JobChange(JobChange::Failed(error)));
        self.end();
    }

    fn end(&mut self) {
        self.has_ended = true;
        self.actions.extend([Action::Disconnect, Action::Departed]);
    }

    /// The coordinator's fallback addresses, in addition to the one in the settings.
    pub fn coordinator_addresses(&self) -> Vec<String> {
        self.welcome.iter().flat_map(|welcome| welcome.others.clone()).collect()
    }

    /// Checks the deadlines.
    pub fn tick(&mut self, now: Duration) {
        if self.has_ended {
            return;
        }
        self.now = now;
        // A stream that is tunnelled through other members may be dead though its first hop works.
        let limit = SILENCE_WARNING.min(self.config.heartbeat_timeout.time);
        let limit = stretch(limit, self.round_trip()) * (1 << self.silent_streams.min(3));
        match self.stream {
            StreamState::Down { retry_at } if now >= retry_at => self.connect(now),
            StreamState::Opening | StreamState::Up if now - self.opened_or_heard >= limit => {
                self.silent_streams += 1;
                self.ended(StreamEnd::Broken("it does not answer".into()), now)
            }
            _ => {}
        }
        self.watch_silence(now);
        if self.elastic.is_some() {
            self.check_elastic_deadlines(now);
        } else if let Some(round) = self.round.take_if(|round| now - round.since >= round.timeout) {
            self.time_out(&round, now);
        }
        self.notify_unconfirmed(now);
    }

    fn time_out(&mut self, round: &Round, now: Duration) {
        let prefix = format!("start-up timed out after {:?}", round.timeout);
        if matches!(self.stream, StreamState::Up) && !self.missing.is_empty() {
            let message = format!(
                "{prefix}: {} never {} (ALLRAIL_STARTUP_TIMEOUT)",
                self.config.names.many(&self.missing),
                round.task
            );
            let error = Error::blaming(ErrorKind::Timeout, &self.missing, message);
            return self.report(&error, 0, now);
        }
        let MembershipConfig { coordinator, .. } = &self.config;
        let message = format!(
            "{prefix}: no word from the coordinator at {coordinator}: {} (ALLRAIL_STARTUP_TIMEOUT)",
            self.problem
        );
        self.announce(News::Fault((&Error::new(ErrorKind::Timeout, message)).into()), now);
    }
}
