//! The coordinator's state machine for an elastic job. It has no sockets, files or clock.
//!
//! An epoch or a commit is saved before it is announced, so a restarted coordinator gives the same
//! answers. Members repeat everything else when they reconnect, such as their wish to join.

mod admission;
mod epochs;
mod ledger;
mod rounds;
mod silence;
#[cfg(test)]
mod tests;
mod troubles;

pub use ledger::{Ledger, LedgerFile};

use crate::admission::Refusal;
use crate::heartbeats::{Liveness, Summary};
use crate::job::Session;
use crate::state::Action;
use allrail_proto::coordinator_message::Body as Out;
use allrail_proto::member_message::Body as In;
use allrail_proto::notice::News;
use allrail_proto::roster::Phase;
use allrail_proto::{Contact, Roster};
use allrail_types::{Error, ErrorKind, Member};
use ledger::End;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;

/// The process in a seat: a member, or one that waits to become a member.
#[derive(Default)]
struct Tenant {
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
    patience: Option<Duration>,
    /// Whether it has asked to become a member.
    is_ready: bool,
    retiring: bool,
}

/// The coordinator's side of the elastic protocol. It serves one job at a time.
#[derive(Default)]
pub struct ElasticState {
    ledger: Ledger,
    /// Job ids derive from it.
    seed: u64,
    now: Duration,
    tenants: BTreeMap<Member, Tenant>,
    seats: HashMap<Session, Member>,
    /// The seats that wait to join, in order of arrival, and the time of the latest arrival.
    queue: Vec<Member>,
    queued_at: Duration,
    /// How many members the first epoch waits for.
    expected: u32,
    /// The reserved seats, with the time at which each reservation ends.
    reserved: BTreeMap<Member, Duration>,
    round: rounds::Round,
    unreachable_pairs: Vec<troubles::UnreachablePair>,
    summary: Summary,
    /// When the job was last unable to continue with the members that the coordinator hears.
    stuck_at: Option<Duration>,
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
    pub fn new(ledger: Ledger, seed: u64) -> Self {
        let mut this = Self { seed, ..Self::default() };
        for member in &ledger.members {
            let incarnation = member.incarnation;
            let address = member.address.clone();
            let contact = Contact { incarnation, address, ..Contact::default() };
            this.actions.push_back(Action::Probe(member.seat, contact.clone()));
            let name = member.name.clone();
            let since = member.since;
            this.tenants.insert(member.seat, Tenant { name, contact, since, ..Tenant::default() });
        }
        Self { ledger, ..this }
    }

    /// Handles a member's message. It ignores streams that do not belong to this job.
    pub fn message(&mut self, session: Session, message: In, now: Duration) {
        let Some(&seat) = self.seats.get(&session) else { return };
        let Some(tenant) = self.tenants.get_mut(&seat) else { return };
        self.now = now;
        tenant.liveness.heard = now;
        match message {
            In::Heartbeat(heartbeat) => {
                let echo = self.summary.answer(seat, &mut tenant.liveness, heartbeat);
                self.send(seat, echo)
            }
            In::Contribution(contribution) => self.contribute(seat, contribution),
            In::Vote(vote) => self.vote(seat, vote),
            In::Trouble(trouble) => self.trouble(seat, trouble),
            In::Readiness(_) => self.enqueue(seat),
            In::Retirement(_) => self.retire(seat),
            In::Notice(notice) => match &notice.news {
                Some(News::Fault(fault)) => self.fail(&fault.into()),
                _ => {
                    self.send(seat, Out::Notice(notice));
                    let message = format!("rank {seat} has left in the middle of a step");
                    self.drop_members(&Error::blaming(ErrorKind::RankLeft, &[seat], message));
                }
            },
            In::Hello(_) => self.violation(seat, "a second hello"),
        }
    }

    /// Whether the stream belongs to this job.
    pub fn has(&self, session: Session) -> bool {
        self.seats.contains_key(&session)
    }

    /// Handles the end of a stream. The member may be dead, or may reconnect.
    pub fn disconnected(&mut self, session: Session) {
        let Some(seat) = self.seats.remove(&session) else { return };
        let Some(tenant) = self.tenants.get_mut(&seat) else { return };
        tenant.session = None;
        if tenant.since == 0 || self.ledger.end == Some(End::Failed) {
            return self.vacate(seat);
        }
        self.actions.push_back(Action::Probe(seat, tenant.contact.clone()));
        self.settle_unreachable_pairs();
    }

    /// Whether this member still has its seat, but no stream.
    pub fn is_in_doubt(&self, seat: Member, contact: &Contact) -> bool {
        self.tenants.get(&seat).is_some_and(|tenant| {
            tenant.contact.incarnation == contact.incarnation && tenant.session.is_none()
        })
    }

    /// Drops the member, since a probe found that its process is gone.
    pub fn vanished(&mut self, seat: Member, contact: &Contact) {
        if self.is_in_doubt(seat, contact) {
            self.drop_members(&Error::lost(seat, "its process has ended"));
        }
    }

    /// Checks the deadlines.
    pub fn tick(&mut self, now: Duration) {
        self.now = now;
        self.reserved.retain(|_, until| now < *until);
        self.watch_silence();
        self.settle_unreachable_pairs();
        self.start_if_enough();
        self.tell_of_waits();
    }

    /// The job's roster, if there is a job.
    pub fn roster(&self) -> Option<Roster> {
        let ledger = Some(&self.ledger).filter(|ledger| ledger.job != 0)?;
        let phase = match ledger.end {
            Some(End::Finished) => Phase::Finished,
            Some(End::Failed) => Phase::Failed,
            None if self.is_running() => Phase::Running,
            None => Phase::Waiting,
        };
        let members = match phase {
            Phase::Finished => ledger.finishers.clone(),
            _ => ledger.members.iter().map(|member| member.name.clone()).collect(),
        };
        Some(Roster {
            phase: phase.into(),
            job: ledger.job,
            job_name: ledger.name.clone(),
            epoch: ledger.epoch,
            step: ledger.step,
            min_size: ledger.min_size,
            max_size: ledger.max_size,
            target_size: ledger.target_size,
            members,
            lost: self.lost.clone(),
            waiting: self.queue.iter().map(|seat| self.tenants[seat].name.clone()).collect(),
            fault: ledger.fault.clone().map(|(_, fault)| fault),
        })
    }

    /// Sets the size that the job is to have from the next step boundary on.
    pub fn resize(&mut self, size: u32) -> Result<(), String> {
        let Ledger { min_size, max_size, .. } = self.ledger;
        if self.ledger.is_over() {
            return Err("the job has ended".into());
        }
        if !(min_size..=max_size).contains(&size) {
            return Err(format!(
                "the job's size must be between {min_size} and {max_size}, not {size}"
            ));
        }
        if std::mem::replace(&mut self.ledger.target_size, size) != size {
            self.save();
        }
        Ok(())
    }

    /// Dismisses the named members at the next step boundary.
    pub fn retire_by_name(&mut self, names: &[String]) {
        let names: HashSet<_> = names.iter().collect();
        let named = self.tenants.iter().filter(|(_, tenant)| names.contains(&tenant.name));
        let seats: Vec<_> = named.map(|(&seat, _)| seat).collect();
        seats.into_iter().for_each(|seat| self.retire(seat));
    }

    fn is_running(&self) -> bool {
        self.ledger.end.is_none()
            && self.ledger.members.len() >= self.ledger.min_size.max(1) as usize
    }

    fn save(&mut self) {
        self.actions.push_back(Action::Save(Box::new(self.ledger.clone())));
    }

    fn send(&mut self, seat: Member, message: Out) {
        let session = self.tenants.get(&seat).and_then(|tenant| tenant.session);
        self.actions.extend(session.map(|session| Action::Send(session, message)));
    }

    fn tell_members(&mut self, message: &Out) {
        let members = self.tenants.values().filter(|tenant| tenant.since != 0);
        let sessions = members.filter_map(|tenant| tenant.session);
        self.actions.extend(sessions.map(|session| Action::Send(session, message.clone())));
    }

    /// Frees a seat. The caller must update the durable state.
    fn vacate(&mut self, seat: Member) {
        let session = self.tenants.remove(&seat).and_then(|tenant| tenant.session);
        session.inspect(|session| _ = self.seats.remove(session));
        self.queue.retain(|&other| other != seat);
        self.unreachable_pairs.retain(|pair| !pair.parties.contains(&seat));
        self.round.is_news = true;
    }

    fn refuse(&mut self, session: Session, refusal: Refusal) {
        self.actions.push_back(Action::Refuse(session, refusal));
    }

    fn log(&mut self, line: String) {
        self.actions.push_back(Action::Log(line));
    }
}
