//! The coordinator's state machine for an elastic job. It has no sockets, files or clock.
//!
//! An epoch or a commit is saved before it is announced, so a restarted coordinator gives the same
//! answers. Members repeat everything else when they reconnect, such as their wish to join. With a
//! shared record most commits are not saved, and are learnt in a [`takeover`].

mod admission;
mod durable;
mod epochs;
mod faults;
mod rounds;
mod silence;
mod takeover;
#[cfg(test)]
mod tests;

pub use durable::{DurableState, StateFile};

use crate::action::{Action, Session};
use crate::admission::Refusal;
use crate::heartbeats::{Liveness, Summary};
use allrail_proto::coordinator_message::Body as ToMember;
use allrail_proto::member_message::Body as FromMember;
use allrail_proto::notice::News;
use allrail_proto::roster::Phase;
use allrail_proto::{Contact, Outcome, Roster, Vote};
use allrail_types::{Error, ErrorKind, Member, MemberNames};
use durable::End;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;
use takeover::Takeover;

/// The process in a seat: a member, or one that waits to become a member.
#[derive(Default)]
struct Occupant {
    name: String,
    contact: Contact,
    /// The epoch in which it joined. Zero while it waits.
    since: u32,
    /// `None` while its stream is broken.
    session: Option<Session>,
    /// The number that it gave to its latest stream.
    stream: u64,
    liveness: Liveness,
    has_explicit_timeout: bool,
    /// How long to wait for it, if it is silent and the job cannot continue without it.
    startup_timeout: Option<Duration>,
    /// Whether it has asked to become a member.
    is_ready: bool,
    retiring: bool,
}

/// The round or vote in progress.
#[derive(Default)]
struct Round {
    /// Zero if unknown, because the coordinator has restarted since the epoch began.
    number: u32,
    parts: BTreeMap<Member, Vec<u8>>,
    /// The approvals so far.
    votes: BTreeMap<Member, Vote>,
    /// The previous round's outcome, to repeat to a member that reconnects.
    outcome: Option<Outcome>,
    /// When the first part or vote came.
    since: Option<Duration>,
    /// Whether waiting processes are due an update, and when they last got one.
    has_changed: bool,
    told_at: Duration,
}

/// A report that one member cannot reach another, which still has its seat.
struct UnreachablePair {
    /// The seats of the reporter and of the suspect.
    seats: [Member; 2],
    error: Error,
    since: Duration,
    /// Whether the only evidence is silence.
    is_silence: bool,
}

/// The coordinator's side of the elastic protocol. It serves one job at a time.
#[derive(Default)]
pub struct ElasticState {
    durable: DurableState,
    /// Orders the coordinators that share a record. Zero with a state file, which only one can open.
    term: u32,
    takeover: Option<Takeover>,
    /// Job ids derive from it.
    seed: u64,
    now: Duration,
    occupants: BTreeMap<Member, Occupant>,
    seats: HashMap<Session, Member>,
    /// The seats that wait to join, in order of arrival, and the time of the latest arrival.
    queue: Vec<Member>,
    queued_at: Duration,
    /// How many members the first epoch waits for.
    expected: u32,
    /// The reserved seats, with the time at which each reservation ends.
    reserved: BTreeMap<Member, Duration>,
    round: Round,
    unreachable_pairs: Vec<UnreachablePair>,
    summary: Summary,
    /// When the job was last unable to continue with the members that the coordinator hears.
    blocked_at: Option<Duration>,
    /// By name, the processes that could not get a seat yet, and when each last asked.
    applicants: HashMap<String, Duration>,
    /// The names of the most recently dropped members.
    lost: Vec<String>,
    /// The coordinator's fallback addresses.
    pub addresses: Vec<String>,
    /// For the actor to carry out, in order.
    pub actions: VecDeque<Action>,
}

impl ElasticState {
    /// Resumes from the saved state, at time zero.
    pub fn new(durable: DurableState, seed: u64) -> Self {
        let mut this = Self { seed, ..Self::default() };
        for member in &durable.members {
            let incarnation = member.incarnation;
            let address = member.address.clone();
            let contact = Contact { incarnation, address, ..Contact::default() };
            this.actions.push_back(Action::Probe(member.seat, contact.clone()));
            let name = member.name.clone();
            let since = member.since;
            this.occupants
                .insert(member.seat, Occupant { name, contact, since, ..Occupant::default() });
        }
        Self { durable, ..this }
    }

    /// Handles a member's message. It ignores streams that do not belong to this job.
    pub fn message(&mut self, session: Session, message: FromMember, now: Duration) {
        let Some(&seat) = self.seats.get(&session) else { return };
        let Some(occupant) = self.occupants.get_mut(&seat) else { return };
        self.now = now;
        occupant.liveness.heard = now;
        match message {
            FromMember::Heartbeat(heartbeat) => {
                let echo = self.summary.answer(seat, &mut occupant.liveness, heartbeat);
                self.send(seat, echo)
            }
            FromMember::Contribution(contribution) => self.contribute(seat, contribution),
            FromMember::Vote(vote) => self.vote(seat, vote),
            FromMember::Trouble(trouble) => self.handle_fault_report(seat, trouble),
            FromMember::Readiness(_) => self.enqueue(seat),
            FromMember::Retirement(_) => self.retire(seat),
            FromMember::Notice(notice) => match &notice.news {
                Some(News::Fault(fault)) => self.fail(&fault.into()),
                _ => {
                    self.send(seat, ToMember::Notice(notice));
                    let what = "has left in the middle of a step";
                    self.drop_members(&self.names(&[seat]).blame(ErrorKind::RankLeft, seat, what));
                }
            },
            FromMember::Hello(_) => self.violation(seat, "a second hello"),
        }
    }

    /// Whether the stream belongs to this job.
    pub fn has_session(&self, session: Session) -> bool {
        self.seats.contains_key(&session)
    }

    /// Handles the end of a stream. The member may be dead, or may reconnect.
    pub fn disconnected(&mut self, session: Session) {
        let Some(seat) = self.seats.remove(&session) else { return };
        let Some(occupant) = self.occupants.get_mut(&seat) else { return };
        occupant.session = None;
        if occupant.since == 0 || self.durable.end == Some(End::Failed) {
            return self.vacate(seat);
        }
        self.actions.push_back(Action::Probe(seat, occupant.contact.clone()));
        self.resolve_unreachable_pairs();
    }

    /// Whether this member still has its seat, but no stream.
    pub fn is_disconnected(&self, seat: Member, contact: &Contact) -> bool {
        self.occupants.get(&seat).is_some_and(|occupant| {
            occupant.contact.incarnation == contact.incarnation && occupant.session.is_none()
        })
    }

    /// Drops the member, since a probe found that its process is gone.
    pub fn vanished(&mut self, seat: Member, contact: &Contact) {
        if !self.is_disconnected(seat, contact) {
            return;
        }
        match &mut self.takeover {
            Some(takeover) => _ = takeover.ended.insert(seat),
            None => self.drop_members(&self.ended_error(seat)),
        }
    }

    fn ended_error(&self, seat: Member) -> Error {
        self.names(&[seat]).lost(seat, "its process has ended")
    }

    /// Checks the deadlines.
    pub fn tick(&mut self, now: Duration) {
        self.now = now;
        self.reserved.retain(|_, until| now < *until);
        self.watch_silence();
        self.resolve_unreachable_pairs();
        self.start_if_enough();
        self.report_waits();
    }

    /// The job's roster, if there is a job.
    pub fn roster(&self) -> Option<Roster> {
        let durable = Some(&self.durable).filter(|durable| durable.job != 0)?;
        let phase = match durable.end {
            Some(End::Finished) => Phase::Finished,
            Some(End::Failed) => Phase::Failed,
            None if self.is_running() => Phase::Running,
            None => Phase::Waiting,
        };
        let members = match phase {
            Phase::Finished => durable.finishers.clone(),
            _ => durable.members.iter().map(|member| member.name.clone()).collect(),
        };
        Some(Roster {
            phase: phase.into(),
            job: durable.job,
            job_name: durable.name.clone(),
            epoch: durable.epoch,
            step: durable.step,
            min_size: durable.min_size,
            max_size: durable.max_size,
            target_size: durable.target_size,
            members,
            lost: self.lost.clone(),
            replaceable: self.replaceable(),
            is_taking_over: self.takeover.is_some(),
            waiting: self.queue.iter().map(|seat| self.occupants[seat].name.clone()).collect(),
            fault: durable.fault.clone().map(|(_, fault)| fault),
        })
    }

    /// Sets the size that the job is to have from the next step boundary on.
    pub fn resize(&mut self, size: u32) -> Result<(), String> {
        let DurableState { min_size, max_size, .. } = self.durable;
        if self.durable.is_over() {
            return Err("the job has ended".into());
        }
        if !(min_size..=max_size).contains(&size) {
            return Err(format!(
                "the job's size must be between {min_size} and {max_size}, not {size}"
            ));
        }
        if std::mem::replace(&mut self.durable.target_size, size) != size {
            self.save();
        }
        Ok(())
    }

    /// Dismisses the named members at the next step boundary.
    pub fn retire_by_name(&mut self, names: &[String]) {
        let names: HashSet<_> = names.iter().collect();
        let named = self.occupants.iter().filter(|(_, occupant)| names.contains(&occupant.name));
        let seats: Vec<_> = named.map(|(&seat, _)| seat).collect();
        seats.into_iter().for_each(|seat| self.retire(seat));
    }

    /// What messages call the occupants of these seats.
    fn names(&self, seats: &[Member]) -> MemberNames {
        let name = |&seat: &Member| Some((seat, self.occupants.get(&seat)?.name.clone()));
        MemberNames::elastic(seats.iter().filter_map(name))
    }

    fn is_running(&self) -> bool {
        self.durable.is_running()
    }

    fn save(&mut self) {
        self.actions.push_back(Action::Save(Box::new(self.durable.clone())));
    }

    fn send(&mut self, seat: Member, message: ToMember) {
        let session = self.occupants.get(&seat).and_then(|occupant| occupant.session);
        self.actions.extend(session.map(|session| Action::Send(session, message)));
    }

    fn broadcast(&mut self, message: &ToMember) {
        let members = self.occupants.values().filter(|occupant| occupant.since != 0);
        let sessions = members.filter_map(|occupant| occupant.session);
        self.actions.extend(sessions.map(|session| Action::Send(session, message.clone())));
    }

    /// Frees a seat. The caller must update the durable state.
    fn vacate(&mut self, seat: Member) {
        let session = self.occupants.remove(&seat).and_then(|occupant| occupant.session);
        session.inspect(|session| _ = self.seats.remove(session));
        self.queue.retain(|&other| other != seat);
        self.unreachable_pairs.retain(|pair| !pair.seats.contains(&seat));
        self.round.has_changed = true;
    }

    fn refuse(&mut self, session: Session, refusal: Refusal) {
        self.actions.push_back(Action::Refuse(session, refusal));
    }

    fn log(&mut self, line: String) {
        self.actions.push_back(Action::Log(line));
    }
}
