//! The coordinator's decisions for a fixed job, with no sockets or clock.

use crate::admission::{Refusal, check_contact, check_hello, check_seat};
use crate::heartbeats::Summary;
use crate::job::{FixedJob, Occupant, Seat, Session};
use allrail_actor::{SILENCE_WARNING, lost_to_silence, silence_limit};
use allrail_proto::coordinator_message::Body as Out;
use allrail_proto::member_message::Body as In;
use allrail_proto::notice::News;
use allrail_proto::{Contact, Contribution, Fault, Hello, Outcome, Roster, View, Welcome};
use allrail_types::{Error, ErrorKind, Rank, mix};
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Duration;

/// The most bytes in one member's part of a round.
pub const MAX_CONTRIBUTION_BYTES: usize = 192 << 10;

/// A member that has been silent this long may have missed some news.
const OUT_OF_TOUCH: Duration = Duration::from_secs(2);

/// How often this many members may all be told who is missing, which costs their number squared.
pub fn news_interval(members: usize) -> Duration {
    Duration::from_micros(500) * members as u32
}

/// What a state needs done.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send this on that stream.
    Send(Session, Out),
    /// End that stream.
    Refuse(Session, Refusal),
    /// Find out whether this member still exists, and call `vanished` if not.
    Probe(Rank, Contact),
    /// Store this for good before doing any more.
    Save(Box<crate::Ledger>),
    /// Tell whoever runs the coordinator.
    Log(String),
}

/// Whether anybody needs the coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupancy {
    /// Every member has left or is lost.
    Deserted,
    /// Some are seated, or have left and may still wait to hear that confirmed.
    Occupied,
    /// One of those that are seated has not been heard lately.
    OutOfTouch,
}

pub struct State {
    world_size: Option<u32>,
    /// The name of rank 0's job, if the coordinator lives there.
    embedded: Option<String>,
    /// Ranks whose processes are known to have ended.
    exited: BTreeSet<Rank>,
    /// Job ids derive from it.
    seed: u64,
    jobs_started: u64,
    job: Option<FixedJob>,
    /// How the job before ended.
    former: Option<Roster>,
    ranks: HashMap<Session, Rank>,
    /// The open streams of members that have left.
    leavers: HashSet<Session>,
    is_out_of_touch: bool,
    /// Where else members can reach it.
    pub addresses: Vec<String>,
    pub actions: VecDeque<Action>,
}

impl State {
    pub fn new(world_size: Option<u32>, embedded: Option<String>, seed: u64) -> Self {
        Self {
            world_size,
            embedded,
            exited: BTreeSet::new(),
            seed,
            jobs_started: 0,
            job: None,
            former: None,
            ranks: HashMap::new(),
            leavers: HashSet::new(),
            is_out_of_touch: false,
            addresses: Vec::new(),
            actions: VecDeque::new(),
        }
    }

    pub fn hello(&mut self, session: Session, hello: &Hello, now: Duration) {
        if let Err(refusal) = self.seat(session, hello, now) {
            if let Refusal::Final(reason) = &refusal {
                self.log(format!("refused rank {}: {reason}", hello.rank));
            }
            self.actions.push_back(Action::Refuse(session, refusal));
        }
    }

    fn seat(&mut self, session: Session, hello: &Hello, now: Duration) -> Result<(), Refusal> {
        check_hello(hello, self.world_size, self.embedded.as_deref())?;
        check_contact(hello)?;
        if hello.job == 0 && self.embedded.is_none() {
            self.give_up_silent_job();
        }
        let job = match &mut self.job {
            Some(job) => job,
            None if hello.job != 0 => {
                return Err(Refusal::Final("the coordinator does not know that job".into()));
            }
            None if self.embedded.is_some() && self.jobs_started > 0 => {
                return Err(Refusal::NotYet("rank 0 is closing".into()));
            }
            none => {
                self.jobs_started += 1;
                none.insert(FixedJob::new(
                    mix(self.seed, self.jobs_started) | 1,
                    hello.job_name.clone(),
                    hello.world_size as usize,
                ))
            }
        };
        let is_known = |known: &Contact| Some(known) == hello.contact.as_ref();
        if job.failed && hello.job == job.id && job.contacts.iter().any(is_known) {
            // It may have been given up on, and must hear why.
            let notices = job.notices.iter().cloned().map(Out::Notice);
            self.actions.extend(notices.map(|notice| Action::Send(session, notice)));
        }
        check_seat(hello, job)?;
        let rank = hello.rank;
        self.ranks.insert(session, rank);
        let mut replies = vec![Out::Welcome(Welcome {
            job: job.id,
            embedded: self.embedded.is_some(),
            others: self.addresses.clone(),
        })];
        if let Some(occupant) = job.occupant(rank) {
            if let Some(old) = occupant.session.replace(session) {
                self.ranks.remove(&old);
                self.actions.push_back(Action::Refuse(
                    old,
                    Refusal::NotYet("a later stream has replaced this one".into()),
                ));
            }
            occupant.stream = hello.stream;
            occupant.liveness.heard = now;
            replies.extend((job.round > 0).then(|| Out::View(job.view())));
            replies.extend(job.last_outcome.clone().map(Out::Outcome));
            replies.extend(job.notices.iter().cloned().map(Out::Notice));
        } else {
            job.seats[rank as usize] = Seat::Taken(Occupant::new(session, hello, now));
            job.contacts[rank as usize] = hello.contact.clone().unwrap_or_default();
            job.outstanding -= 1;
            job.changed = true;
        }
        self.actions.extend(replies.into_iter().map(|reply| Action::Send(session, reply)));
        self.progress(session);
        Ok(())
    }

    pub fn message(&mut self, session: Session, message: In, now: Duration) {
        let (Some(&rank), Some(job)) = (self.ranks.get(&session), &mut self.job) else { return };
        let Some(Seat::Taken(occupant)) = job.seats.get_mut(rank as usize) else { return };
        occupant.liveness.heard = now;
        match message {
            In::Hello(_) => self.violation(rank, "a second hello"),
            In::Vote(_) | In::Trouble(_) | In::Retirement(_) | In::Readiness(_) => {
                self.violation(rank, "a message of an elastic job")
            }
            In::Heartbeat(heartbeat) => {
                let echo = job.summary.answer(rank, &mut occupant.liveness, heartbeat);
                self.actions.push_back(Action::Send(session, echo))
            }
            In::Contribution(contribution) => self.contribute(session, rank, contribution),
            In::Notice(notice) => match notice.news {
                Some(News::Fault(fault)) => {
                    let gone =
                        |&rank: &Rank| matches!(job.seats.get(rank as usize), Some(Seat::Vacated));
                    let error = Error::from(&fault);
                    // A leaver's links close, which looks like death to a peer that has yet to hear.
                    if !(error.kind() == ErrorKind::RankLost && fault.ranks.iter().all(gone)) {
                        self.fail(&error);
                    }
                }
                Some(News::Departure(departure)) if departure.member == rank => {
                    if job.round == 0 {
                        self.fail(&Error::left(rank, "start-up"));
                    }
                    self.announce(News::Departure(departure));
                    self.leavers.insert(session);
                    self.vacate(rank);
                }
                _ => self.violation(rank, "a notice that is not its own"),
            },
        }
    }

    fn contribute(
        &mut self,
        session: Session,
        rank: Rank,
        Contribution { round, value, .. }: Contribution,
    ) {
        let Some(job) = self.job.as_mut().filter(|job| round >= job.round) else { return };
        if round == 0 || round > job.round || value.len() > MAX_CONTRIBUTION_BYTES {
            return self.violation(rank, "a contribution that is too early or too long");
        }
        if job.occupant(rank).is_some_and(|occupant| occupant.value.replace(value).is_none()) {
            job.outstanding -= 1;
            job.changed = true;
        }
        self.progress(session);
    }

    /// Ends the round if it is complete. If not, tells `session` who is missing.
    fn progress(&mut self, session: Session) {
        let Some(job) = self.job.as_mut().filter(|job| !job.failed) else { return };
        if job.outstanding > 0 {
            let waiting =
                job.is_small().then(|| Action::Send(session, Out::Waiting(job.waiting())));
            return self.actions.extend(waiting);
        }
        let round = job.round;
        let size = job.seats.len();
        job.round = round + 1;
        job.outstanding = size;
        job.changed = false;
        if round == 0 {
            let view = job.view();
            self.log(format!("formed a group of {size}"));
            return self.broadcast(&Out::View(view));
        }
        let values = (0..size as Rank)
            .map(|rank| job.occupant(rank).and_then(|o| o.value.take()).unwrap_or_default());
        let outcome = Outcome { round, values: values.collect() };
        job.last_outcome = Some(outcome.clone());
        self.broadcast(&Out::Outcome(outcome));
    }

    /// A stream has ended. Its member may be dead, or may come back on another.
    pub fn disconnected(&mut self, session: Session) {
        self.leavers.remove(&session);
        let (Some(rank), Some(job)) = (self.ranks.remove(&session), &mut self.job) else { return };
        if job.failed {
            return self.vacate(rank);
        }
        if let Some(occupant) = job.occupant(rank) {
            occupant.session = None;
            self.actions.push_back(Action::Probe(rank, job.contacts[rank as usize].clone()));
        }
    }

    /// Whether this member's stream is broken, with no verdict on it yet.
    pub fn is_in_doubt(&mut self, rank: Rank, contact: &Contact) -> bool {
        let job = self.job.as_mut().filter(|job| job.contacts.get(rank as usize) == Some(contact));
        job.and_then(|job| job.occupant(rank)).is_some_and(|occupant| occupant.session.is_none())
    }

    /// A probe found that the member no longer exists.
    pub fn vanished(&mut self, rank: Rank, contact: &Contact) {
        if self.is_in_doubt(rank, contact) {
            self.fail(&Error::lost(rank, "its process ended without closing its communicator"));
            self.vacate(rank);
        }
    }

    /// A probe found that the member left while its stream was broken, or failed for `fault`. It has told
    /// its peers itself.
    pub fn has_ended(&mut self, rank: Rank, contact: &Contact, fault: Option<Fault>) {
        if self.is_in_doubt(rank, contact) {
            fault.inspect(|fault| self.fail(&Error::from(fault)));
            self.vacate(rank);
        }
    }

    /// The process of `rank` has ended, so no job that waits for it can form.
    pub fn exited(&mut self, rank: Rank) {
        self.exited.insert(rank);
    }

    pub fn tick(&mut self, now: Duration) {
        let awaited = |job: &FixedJob| {
            self.exited
                .iter()
                .copied()
                .find(|&rank| matches!(job.seats.get(rank as usize), Some(Seat::Empty)))
        };
        if let Some(rank) = self.job.as_ref().and_then(awaited) {
            self.fail(&Error::blaming(
                ErrorKind::RankLeft,
                &[rank],
                format!("rank {rank} exited without joining"),
            ));
        }
        let Some(job) = &mut self.job else { return };
        if now - job.told_at >= news_interval(job.seats.len()) && std::mem::take(&mut job.changed) {
            job.told_at = now;
            let waiting = job.waiting();
            self.broadcast(&Out::Waiting(waiting));
        }
        self.watch_silence(now);
    }

    /// A coordinator that hears nobody blames no member. By itself it waits, since a fixed job can do without
    /// it. Inside rank 0 it is that rank that the others cannot reach.
    fn watch_silence(&mut self, now: Duration) {
        let Some(job) = &mut self.job else { return };
        job.summary =
            Summary::of(job.occupants().map(|(rank, occupant)| (rank, occupant.liveness)), now);
        let local = job.local_ranks(self.embedded.is_some(), &self.addresses, now);
        let remote = job.last_remote(&local).map(|last| (now - last.liveness.heard, last.timeout));
        if !local.is_empty() && remote.is_some_and(|(silence, _)| silence >= SILENCE_WARNING) {
            job.summary.cut_off(local);
        } else if remote.is_some_and(|(silence, _)| silence >= SILENCE_WARNING / 2) {
            // Hosts fall silent a heartbeat apart, and the first must not be named for this one's fault.
            job.summary.silent.retain(|rank| local.contains(rank));
        }
        job.deafness =
            remote.filter(|&(silence, timeout)| silence >= timeout / 2).map(|pair| pair.0);
        job.deaf_at = if job.deafness.is_some() { now } else { job.deaf_at };
        let silence = |occupant: &Occupant| now - occupant.liveness.heard;
        self.is_out_of_touch =
            !job.failed && job.occupants().any(|(_, o)| silence(o) >= OUT_OF_TOUCH);
        let silent = job.occupants().filter(|(_, occupant)| {
            silence(occupant).min(now - job.deaf_at) >= silence_limit(occupant.timeout)
        });
        let silent: Vec<_> = silent.map(|(rank, occupant)| (rank, occupant.timeout)).collect();
        self.cut_off_rank_0(silence_limit).inspect(|error| self.fail(error));
        for (rank, timeout) in silent {
            self.fail(&lost_to_silence(rank, "sent no heartbeat", timeout));
            self.vacate(rank);
        }
    }

    /// The error for an embedded coordinator that has been deaf for this `share` of the timeout.
    fn cut_off_rank_0(&self, share: fn(Duration) -> Duration) -> Option<Error> {
        let job = self.job.as_ref().filter(|_| self.embedded.is_some())?;
        let (_, Occupant { timeout, .. }) = job.occupants().next().filter(|first| first.0 == 0)?;
        (job.deafness? >= share(*timeout))
            .then(|| lost_to_silence(0, "heard no other host", *timeout))
    }

    /// Makes room for a new job, if all of the present one have been silent for their timeout.
    fn give_up_silent_job(&mut self) {
        let Some(job) = &self.job else { return };
        let is_gone =
            |occupant: &Occupant| job.deafness.is_some_and(|time| time >= occupant.timeout);
        let gone = job.occupants().filter(|(_, occupant)| is_gone(occupant));
        let gone: Vec<_> = gone.map(|(rank, occupant)| (rank, occupant.session)).collect();
        for (rank, session) in gone {
            let refusal = Refusal::NotYet("another job has taken its place".into());
            self.actions.extend(session.map(|session| Action::Refuse(session, refusal)));
            self.vacate(rank);
        }
    }

    /// The whole view of the job with this id, once it has one.
    pub fn contacts(&self, id: u64) -> Option<View> {
        let job = self.job.as_ref().filter(|job| job.id == id && job.round > 0)?;
        Some(View { members: job.contacts.clone(), ..job.view() })
    }

    /// How the latest job stands, if there has been one.
    pub fn roster(&self) -> Option<Roster> {
        self.job.as_ref().map(FixedJob::roster).or_else(|| self.former.clone())
    }

    pub fn occupancy(&self) -> Occupancy {
        match &self.job {
            None if self.leavers.is_empty() => Occupancy::Deserted,
            Some(_) if self.is_out_of_touch => Occupancy::OutOfTouch,
            _ => Occupancy::Occupied,
        }
    }

    fn violation(&mut self, rank: Rank, what: &str) {
        self.fail(&Error::blaming(
            ErrorKind::Protocol,
            &[rank],
            format!("rank {rank} broke the protocol: {what}"),
        ));
    }

    fn fail(&mut self, error: &Error) {
        if self.job.as_ref().is_some_and(|job| !job.failed) {
            // If rank 0 was cut off for that long, the others have gone because of it.
            let cut_off = self.cut_off_rank_0(|timeout| timeout * 3 / 4);
            let error =
                cut_off.as_ref().filter(|_| error.kind() == ErrorKind::RankLost).unwrap_or(error);
            self.log(format!("the job failed: {error}"));
            self.announce(News::Fault(error.into()));
        }
    }

    fn announce(&mut self, news: News) {
        let Some(job) = self.job.as_mut().filter(|job| !job.failed) else { return };
        job.failed = matches!(news, News::Fault(_));
        job.notices.push(news.clone().into());
        self.broadcast(&Out::Notice(news.into()));
    }

    /// Rank 0 comes last: told of a failure, it may exit and take an embedded coordinator along.
    fn broadcast(&mut self, message: &Out) {
        let sessions: Vec<_> = self
            .job
            .iter()
            .flat_map(FixedJob::occupants)
            .filter_map(|(_, occupant)| occupant.session)
            .collect();
        self.actions.extend(
            sessions.into_iter().rev().map(|session| Action::Send(session, message.clone())),
        );
    }

    fn vacate(&mut self, rank: Rank) {
        let Some(job) = &mut self.job else { return };
        if let Some(session) = job.occupant(rank).and_then(|occupant| occupant.session) {
            self.ranks.remove(&session);
        }
        job.seats[rank as usize] = Seat::Vacated;
        if job.occupants().next().is_none() {
            self.former = self.job.take().map(|job| job.roster());
            self.log("all ranks have gone".into());
        }
    }

    fn log(&mut self, line: String) {
        self.actions.push_back(Action::Log(line));
    }
}
