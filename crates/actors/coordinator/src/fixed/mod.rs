//! The coordinator's state machine for a fixed job. It has no sockets or clock.

mod job;
#[cfg(test)]
mod tests;

use crate::action::{Action, MAX_CONTRIBUTION_BYTES, Session, broadcast_interval};
use crate::admission::{Refusal, check_contact, check_hello};
use crate::heartbeats::Summary;
use allrail_actor::{SILENCE_WARNING, lost_to_silence, silence_limit};
use allrail_proto::coordinator_message::Body as ToMember;
use allrail_proto::member_message::Body as FromMember;
use allrail_proto::notice::News;
use allrail_proto::{Contact, Contribution, Fault, Hello, Outcome, Roster, View, Welcome};
use allrail_types::{Error, ErrorKind, MemberNames, Rank, mix};
use job::{FixedJob, Occupant, SeatState, check_seat};
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Duration;

/// A member that has been silent this long may have missed a notice.
const OUT_OF_TOUCH: Duration = Duration::from_secs(2);

/// Whether anybody needs the coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupancy {
    /// Every member has left or is lost.
    Vacant,
    /// Some members have seats, or have left and may still be waiting for the confirmation.
    Occupied,
    /// A member with a seat has not been heard recently.
    OutOfTouch,
}

#[derive(Default)]
pub struct FixedState {
    world_size: Option<u32>,
    /// The name of rank 0's job, if the coordinator runs in that rank.
    embedded: Option<String>,
    /// Ranks whose processes are known to have ended.
    exited: BTreeSet<Rank>,
    /// Job ids derive from it.
    seed: u64,
    jobs_started: u64,
    job: Option<FixedJob>,
    /// The previous job's final roster.
    previous_roster: Option<Roster>,
    ranks: HashMap<Session, Rank>,
    /// The open streams of members that have left.
    leavers: HashSet<Session>,
    is_out_of_touch: bool,
    /// The coordinator's fallback addresses.
    pub addresses: Vec<String>,
    pub actions: VecDeque<Action>,
}

impl FixedState {
    pub fn new(world_size: Option<u32>, embedded: Option<String>, seed: u64) -> Self {
        Self { world_size, embedded, seed, ..Self::default() }
    }

    pub fn hello(&mut self, session: Session, hello: &Hello, now: Duration) {
        if let Err(refusal) = self.admit(session, hello, now) {
            if let Refusal::Final(reason) = &refusal {
                self.log(format!("refused rank {}: {reason}", hello.rank));
            }
            self.actions.push_back(Action::Refuse(session, refusal));
        }
    }

    fn admit(&mut self, session: Session, hello: &Hello, now: Duration) -> Result<(), Refusal> {
        check_hello(hello, self.world_size, self.embedded.as_deref())?;
        check_contact(hello)?;
        if hello.job == 0 && self.embedded.is_none() {
            self.abandon_silent_job();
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
            // This member may have been declared lost, and must be told why.
            let notices = job.notices.iter().cloned().map(ToMember::Notice);
            self.actions.extend(notices.map(|notice| Action::Send(session, notice)));
        }
        check_seat(hello, job)?;
        let rank = hello.rank;
        self.ranks.insert(session, rank);
        let mut replies = vec![ToMember::Welcome(Welcome {
            job: job.id,
            embedded: self.embedded.is_some(),
            others: self.addresses.clone(),
        })];
        if let Some(occupant) = job.occupant(rank) {
            if let Some(old) = occupant.session.replace(session) {
                self.ranks.remove(&old);
                let refusal = Refusal::NotYet("a later stream has replaced this one".into());
                self.actions.push_back(Action::Refuse(old, refusal));
            }
            occupant.stream = hello.stream;
            occupant.liveness.heard = now;
            replies.extend((job.round > 0).then(|| ToMember::View(job.view())));
            replies.extend(job.last_outcome.clone().map(ToMember::Outcome));
            replies.extend(job.notices.iter().cloned().map(ToMember::Notice));
        } else {
            job.seats[rank as usize] = SeatState::Taken(Occupant::new(session, hello, now));
            job.contacts[rank as usize] = hello.contact.clone().unwrap_or_default();
            job.outstanding -= 1;
            job.changed = true;
        }
        self.actions.extend(replies.into_iter().map(|reply| Action::Send(session, reply)));
        self.advance_round(session);
        Ok(())
    }

    pub fn message(&mut self, session: Session, message: FromMember, now: Duration) {
        let (Some(&rank), Some(job)) = (self.ranks.get(&session), &mut self.job) else { return };
        let Some(SeatState::Taken(occupant)) = job.seats.get_mut(rank as usize) else { return };
        occupant.liveness.heard = now;
        match message {
            FromMember::Hello(_) => self.violation(rank, "a second hello"),
            FromMember::Vote(_)
            | FromMember::Trouble(_)
            | FromMember::Retirement(_)
            | FromMember::Readiness(_) => self.violation(rank, "a message of an elastic job"),
            FromMember::Heartbeat(heartbeat) => {
                let echo = job.summary.answer(rank, &mut occupant.liveness, heartbeat);
                self.actions.push_back(Action::Send(session, echo))
            }
            FromMember::Contribution(contribution) => self.contribute(session, rank, contribution),
            FromMember::Notice(notice) => match notice.news {
                Some(News::Fault(fault)) => {
                    let gone = |&rank: &Rank| {
                        matches!(job.seats.get(rank as usize), Some(SeatState::Vacated))
                    };
                    let error = Error::from(&fault);
                    // A leaver's links close, so a peer that has not been told may report it lost.
                    if !(error.kind() == ErrorKind::RankLost && fault.ranks.iter().all(gone)) {
                        self.fail(&error);
                    }
                }
                Some(News::Departure(departure)) if departure.member == rank => {
                    if job.round == 0 {
                        self.fail(&MemberNames::RANKS.left(rank, "start-up"));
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
        self.advance_round(session);
    }

    /// Ends the round if it is complete. If not, tells `session` who is missing.
    fn advance_round(&mut self, session: Session) {
        let Some(job) = self.job.as_mut().filter(|job| !job.failed) else { return };
        if job.outstanding > 0 {
            let waiting =
                job.is_small().then(|| Action::Send(session, ToMember::Waiting(job.waiting())));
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
            return self.broadcast(&ToMember::View(view));
        }
        let values = (0..size as Rank)
            .map(|rank| job.occupant(rank).and_then(|o| o.value.take()).unwrap_or_default());
        let outcome = Outcome::new(round, values);
        job.last_outcome = Some(outcome.clone());
        self.broadcast(&ToMember::Outcome(outcome));
    }

    /// Handles the end of a stream. The member may be dead, or may reconnect.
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

    /// Whether this member still has its seat, but no stream.
    pub fn is_disconnected(&mut self, rank: Rank, contact: &Contact) -> bool {
        let job = self.job.as_mut().filter(|job| job.contacts.get(rank as usize) == Some(contact));
        job.and_then(|job| job.occupant(rank)).is_some_and(|occupant| occupant.session.is_none())
    }

    /// Fails the job, since a probe found that the member's process is gone.
    pub fn vanished(&mut self, rank: Rank, contact: &Contact) {
        if self.is_disconnected(rank, contact) {
            self.fail(
                &MemberNames::RANKS
                    .lost(rank, "its process ended without closing its communicator"),
            );
            self.vacate(rank);
        }
    }

    /// Frees the seat of a disconnected member that a probe found to have left, or to have failed
    /// with `fault`. That member has told its peers itself.
    pub fn has_ended(&mut self, rank: Rank, contact: &Contact, fault: Option<Fault>) {
        if self.is_disconnected(rank, contact) {
            fault.inspect(|fault| self.fail(&Error::from(fault)));
            self.vacate(rank);
        }
    }

    /// Records that the process of `rank` has ended, which fails any job that waits for it to join.
    pub fn exited(&mut self, rank: Rank) {
        self.exited.insert(rank);
    }

    pub fn tick(&mut self, now: Duration) {
        let Some(job) = &self.job else { return };
        let is_awaited =
            |&rank: &Rank| matches!(job.seats.get(rank as usize), Some(SeatState::Empty));
        if let Some(rank) = self.exited.iter().copied().find(is_awaited) {
            let message = format!("rank {rank} exited without joining");
            self.fail(&Error::blaming(ErrorKind::RankLeft, &[rank], message));
        }
        let Some(job) = &mut self.job else { return };
        if now - job.told_at >= broadcast_interval(job.seats.len())
            && std::mem::take(&mut job.changed)
        {
            job.told_at = now;
            let waiting = job.waiting();
            self.broadcast(&ToMember::Waiting(waiting));
        }
        self.watch_silence(now);
    }

    /// Fails the job if a member has been silent for too long.
    ///
    /// A coordinator that hears no other host does not blame the silent members. A standalone one
    /// waits, since a fixed job can run without it. An embedded one blames rank 0.
    fn watch_silence(&mut self, now: Duration) {
        let Some(job) = &mut self.job else { return };
        job.summary =
            Summary::of(job.occupants().map(|(rank, occupant)| (rank, occupant.liveness)), now);
        let local = job.local_ranks(self.embedded.is_some(), &self.addresses, now);
        let remote = job.last_remote(&local).map(|last| (now - last.liveness.heard, last.timeout));
        if !local.is_empty() && remote.is_some_and(|(silence, _)| silence >= SILENCE_WARNING) {
            job.summary.cut_off(local);
        } else if remote.is_some_and(|(silence, _)| silence >= SILENCE_WARNING / 2) {
            // Hosts fall silent a heartbeat apart. Do not name the first if this host is cut off.
            job.summary.silent.retain(|rank| local.contains(rank));
        }
        job.remote_silence =
            remote.filter(|&(silence, timeout)| silence >= timeout / 2).map(|pair| pair.0);
        job.isolated_at = if job.remote_silence.is_some() { now } else { job.isolated_at };
        let silence = |occupant: &Occupant| now - occupant.liveness.heard;
        self.is_out_of_touch =
            !job.failed && job.occupants().any(|(_, o)| silence(o) >= OUT_OF_TOUCH);
        let silent = job.occupants().filter(|(_, occupant)| {
            silence(occupant).min(now - job.isolated_at) >= silence_limit(occupant.timeout)
        });
        let silent: Vec<_> = silent.map(|(rank, occupant)| (rank, occupant.timeout)).collect();
        self.blame_isolated_rank_0(silence_limit).inspect(|error| self.fail(error));
        for (rank, timeout) in silent {
            self.fail(&lost_to_silence(&MemberNames::RANKS, rank, "sent no heartbeat", timeout));
            self.vacate(rank);
        }
    }

    /// The error that blames rank 0, if the coordinator runs in it and has heard no other host for
    /// this `share` of the timeout.
    fn blame_isolated_rank_0(&self, share: fn(Duration) -> Duration) -> Option<Error> {
        let job = self.job.as_ref().filter(|_| self.embedded.is_some())?;
        let (_, Occupant { timeout, .. }) = job.occupants().next().filter(|first| first.0 == 0)?;
        (job.remote_silence? >= share(*timeout))
            .then(|| lost_to_silence(&MemberNames::RANKS, 0, "heard no other host", *timeout))
    }

    /// Makes room for a new job, if all members of the current one are past their timeout.
    fn abandon_silent_job(&mut self) {
        let Some(job) = &self.job else { return };
        let is_gone =
            |occupant: &Occupant| job.remote_silence.is_some_and(|time| time >= occupant.timeout);
        let gone = job.occupants().filter(|(_, occupant)| is_gone(occupant));
        let gone: Vec<_> = gone.map(|(rank, occupant)| (rank, occupant.session)).collect();
        for (rank, session) in gone {
            let refusal = Refusal::NotYet("another job has taken its place".into());
            self.actions.extend(session.map(|session| Action::Refuse(session, refusal)));
            self.vacate(rank);
        }
    }

    /// The view of the job with this id, with all members. `None` until every rank has joined.
    pub fn contacts(&self, id: u64) -> Option<View> {
        let job = self.job.as_ref().filter(|job| job.id == id && job.round > 0)?;
        Some(View { members: job.contacts.clone(), ..job.view() })
    }

    /// The roster of the latest job, if there has been one.
    pub fn roster(&self) -> Option<Roster> {
        self.job.as_ref().map(FixedJob::roster).or_else(|| self.previous_roster.clone())
    }

    pub fn occupancy(&self) -> Occupancy {
        match &self.job {
            None if self.leavers.is_empty() => Occupancy::Vacant,
            Some(_) if self.is_out_of_touch => Occupancy::OutOfTouch,
            _ => Occupancy::Occupied,
        }
    }

    fn violation(&mut self, rank: Rank, what: &str) {
        let message = format!("rank {rank} broke the protocol: {what}");
        self.fail(&Error::blaming(ErrorKind::Protocol, &[rank], message));
    }

    fn fail(&mut self, error: &Error) {
        if self.job.as_ref().is_some_and(|job| !job.failed) {
            // If rank 0 has been cut off for this long, that is why the other ranks seem lost.
            let cut_off = self.blame_isolated_rank_0(|timeout| timeout * 3 / 4);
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
        self.broadcast(&ToMember::Notice(news.into()));
    }

    /// Sends to rank 0 last: told of a failure, it may exit and so stop an embedded coordinator.
    fn broadcast(&mut self, message: &ToMember) {
        let occupants = self.job.iter().flat_map(FixedJob::occupants);
        let sessions: Vec<_> = occupants.filter_map(|(_, occupant)| occupant.session).collect();
        self.actions.extend(
            sessions.into_iter().rev().map(|session| Action::Send(session, message.clone())),
        );
    }

    fn vacate(&mut self, rank: Rank) {
        let Some(job) = &mut self.job else { return };
        if let Some(session) = job.occupant(rank).and_then(|occupant| occupant.session) {
            self.ranks.remove(&session);
        }
        job.seats[rank as usize] = SeatState::Vacated;
        if job.occupants().next().is_none() {
            self.previous_roster = self.job.take().map(|job| job.roster());
            self.log("all ranks have gone".into());
        }
    }

    fn log(&mut self, line: String) {
        self.actions.push_back(Action::Log(line));
    }
}
