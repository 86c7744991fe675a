//! Decides the members of the next epoch, and how the job ends.

use super::ledger::{End, Entry};
use super::rounds::Round;
use super::{ElasticState, Out};
use crate::admission::Refusal;
use allrail_proto::notice::News;
use allrail_proto::{Epoch, Fault};
use allrail_types::{Error, ErrorKind, Member};
use std::time::Duration;

/// The first epoch starts with fewer members than expected once all are ready, and no other has
/// become ready for this long.
const GATHERING: Duration = Duration::from_secs(2);

/// The change of members at the next step boundary.
#[derive(Default)]
pub(super) struct EpochChange {
    leavers: Vec<Member>,
    /// How many join from the front of the queue.
    joiners: usize,
}

impl EpochChange {
    pub fn is_empty(&self) -> bool {
        self.leavers.is_empty() && self.joiners == 0
    }
}

impl ElasticState {
    pub(super) fn plan(&self) -> EpochChange {
        let least = self.ledger.min_size as usize;
        let target = self.ledger.target_size as usize;
        let (mut leavers, mut stayers): (Vec<_>, Vec<_>) =
            self.ledger.members.iter().partition(|member| self.tenants[&member.seat].retiring);
        leavers.extend(stayers.drain(target.min(stayers.len())..));
        let joiners = self.queue.len().min(target - stayers.len());
        let mut size = stayers.len() + joiners;
        // The last member that has the state stays for one more step, to hand the state over.
        if !stayers.iter().any(|member| member.holds_state)
            && let Some(heir) = leavers.iter().position(|member| member.holds_state)
            && size + 1 >= least.max(2)
        {
            leavers.remove(heir);
            size += 1;
        }
        let leavers = leavers.iter().map(|member| member.seat).collect();
        EpochChange { leavers, joiners: if size >= least { joiners } else { 0 } }
    }

    /// Begins a new epoch. `cause` is `None` for a planned change.
    pub(super) fn regroup(&mut self, cause: Option<&Error>) {
        let EpochChange { leavers, joiners } = self.plan();
        let ledger = &mut self.ledger;
        let stays = |member: &Entry| member.holds_state && !leavers.contains(&member.seat);
        let is_lost = ledger.step > 0 && !ledger.members.iter().any(stays);
        ledger.epoch += 1;
        ledger.fault = cause.map(|cause| (ledger.epoch, cause.into())).or(ledger.fault.take());
        for seat in self.queue.drain(..if is_lost { 0 } else { joiners }) {
            let tenant = self.tenants.entry(seat).or_default();
            tenant.since = ledger.epoch;
            ledger.members.push(Entry {
                seat,
                name: tenant.name.clone(),
                incarnation: tenant.contact.incarnation,
                address: tenant.contact.address.clone(),
                since: ledger.epoch,
                holds_state: false,
            });
        }
        self.round = Round::first();
        if is_lost {
            let why = cause.map_or("they were all told to leave".into(), Error::to_string);
            let message =
                format!("no member is left that has the state of step {}: {why}", self.ledger.step);
            // The Kubernetes operator uses the kind to tell whether the program ended by itself.
            let has_left = cause.is_some_and(|cause| cause.kind() == ErrorKind::RankLeft);
            let kind = if has_left { ErrorKind::RankLeft } else { ErrorKind::RankLost };
            let fault = Fault::from(&Error::new(kind, message));
            self.ledger.end = Some(End::Failed);
            self.ledger.fault = Some((self.ledger.epoch, fault));
        }
        self.announce(&leavers);
    }

    /// Ends the job, since its last step has been committed.
    pub(super) fn finish(&mut self) {
        self.ledger.end = Some(End::Finished);
        self.ledger.epoch += 1;
        self.ledger.finishers =
            self.ledger.members.iter().map(|member| member.name.clone()).collect();
        self.announce(&Vec::from_iter(self.tenants.keys().copied()));
    }

    /// Ends the job for a fault that a new epoch would not fix.
    pub(super) fn fail(&mut self, error: &Error) {
        if self.ledger.end.is_none() {
            self.ledger.end = Some(End::Failed);
            self.ledger.fault = Some((self.ledger.epoch, error.into()));
            self.announce(&[]);
        }
    }

    /// Removes `leavers`, saves the state, and sends everyone the job's status.
    fn announce(&mut self, leavers: &[Member]) {
        self.note_dismissals(leavers);
        self.save();
        leavers.iter().for_each(|&seat| self.dismiss(seat));
        let standing = self.standing();
        let ledger = &self.ledger;
        let cause = ledger.fault.as_ref().filter(|fault| fault.0 == ledger.epoch);
        let cause = cause.map(|(_, fault)| format!(": {}", fault.message)).unwrap_or_default();
        let line = match ledger.end {
            Some(End::Finished) => format!("the job has finished after {} steps", ledger.step),
            Some(End::Failed) => format!("the job failed{cause}"),
            None => format!(
                "epoch {} has {} members at step {}{cause}",
                ledger.epoch,
                ledger.members.len(),
                ledger.step
            ),
        };
        self.log(line);
        self.tell_members(&standing);
        if self.ledger.end.is_some() {
            self.queue.clone().into_iter().for_each(|seat| self.send(seat, standing.clone()));
        }
    }

    fn note_dismissals(&mut self, seats: &[Member]) {
        let ledger = &mut self.ledger;
        ledger.members.retain(|member| !seats.contains(&member.seat));
        ledger
            .dismissed
            .extend(seats.iter().map(|seat| (self.tenants[seat].contact.incarnation, ledger.step)));
        keep_latest(&mut ledger.dismissed, ledger.max_size);
    }

    fn dismiss(&mut self, seat: Member) {
        self.send(seat, self.dismissal(self.ledger.step));
        self.vacate(seat);
    }

    pub(super) fn dismissal(&self, step: u64) -> Out {
        Out::Epoch(Epoch {
            number: self.ledger.epoch.max(1),
            step,
            dismissed: true,
            finished: self.ledger.end == Some(End::Finished) && step == self.ledger.step,
            ..Epoch::default()
        })
    }

    /// The job's status as a message for members: the current epoch, or the fault that ended the
    /// job.
    pub(super) fn standing(&self) -> Out {
        let ledger = &self.ledger;
        if let (Some(End::Failed), Some((_, fault))) = (ledger.end, &ledger.fault) {
            return Out::Notice(News::Fault(fault.clone()).into());
        }
        let cause = ledger.fault.clone().filter(|fault| fault.0 == ledger.epoch);
        Out::Epoch(Epoch {
            number: ledger.epoch,
            step: ledger.step,
            seats: ledger.members.iter().map(|member| member.seat).collect(),
            since: ledger.members.iter().map(|member| member.since).collect(),
            running: self.is_running(),
            cause: cause.map(|(_, fault)| fault),
            ..Epoch::default()
        })
    }

    /// Dismisses the process in `seat` at the next step boundary. It is dismissed at once if it is
    /// still waiting to join, or if the job is not taking steps.
    pub(super) fn retire(&mut self, seat: Member) {
        let Some(tenant) = self.tenants.get_mut(&seat) else { return };
        tenant.retiring = true;
        if tenant.since == 0 {
            self.dismiss(seat);
        } else if self.ledger.end.is_none() && !self.is_running() {
            self.regroup(None);
        }
    }

    pub(super) fn start_if_enough(&mut self) {
        let ledger = &self.ledger;
        let waiting = self.queue.len() as u32;
        let is_gathered = ledger.epoch > 0
            || waiting >= self.expected.min(ledger.target_size)
            || self.now - self.queued_at >= GATHERING && self.queue.len() == self.tenants.len();
        let is_enough = ledger.members.len() as u32 + waiting >= ledger.min_size.max(1);
        if is_gathered && is_enough && ledger.end.is_none() && !self.is_running() {
            self.regroup(None);
        }
    }

    /// Removes the members that `error` blames, and begins a new epoch without them.
    pub(super) fn drop_members(&mut self, error: &Error) {
        let seats: Vec<_> = error.ranks().iter().map(|&seat| seat as Member).collect();
        let gone: Vec<_> =
            self.ledger.members.extract_if(.., |member| seats.contains(&member.seat)).collect();
        let names: Vec<_> =
            gone.iter().map(|member| format!("rank {} is {}", member.seat, member.name)).collect();
        if error.kind() != ErrorKind::RankLeft {
            self.lost.extend(gone.iter().map(|member| member.name.clone()));
            keep_latest(&mut self.lost, self.ledger.max_size);
        }
        let sessions: Vec<_> =
            seats.iter().filter_map(|seat| self.tenants.get(seat)?.session).collect();
        seats.iter().for_each(|&seat| self.vacate(seat));
        if !gone.is_empty() && self.ledger.end.is_none() {
            let message = format!("{error} ({})", names.join(", "));
            self.regroup(Some(&Error::blaming(error.kind(), &seats, message)));
        }
        let refusal = Refusal::Final(format!("the job has gone on without it: {error}"));
        sessions.into_iter().for_each(|session| self.refuse(session, refusal.clone()));
    }
}

/// Trims a list of former members. It keeps enough entries for a whole job that leaves at once.
fn keep_latest<T>(list: &mut Vec<T>, max_size: u32) {
    list.drain(..list.len().saturating_sub(max_size.max(64) as usize));
}
