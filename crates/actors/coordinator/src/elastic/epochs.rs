//! Decides the members of the next epoch, and how the job ends.

use super::durable::{DurableMember, End};
use super::{ElasticState, Round, ToMember};
use crate::admission::Refusal;
use allrail_proto::notice::News;
use allrail_proto::{Epoch, Fault};
use allrail_types::{Error, ErrorKind, Member, MemberNames, count};
use std::time::Duration;

/// The first epoch starts with fewer members than expected once all are ready, and no other has
/// become ready for this long.
const FIRST_EPOCH_WAIT: Duration = Duration::from_secs(2);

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
    pub(super) fn planned_change(&self) -> EpochChange {
        let least = self.durable.min_size as usize;
        let target = self.durable.target_size as usize;
        let (mut leavers, mut stayers): (Vec<_>, Vec<_>) =
            self.durable.members.iter().partition(|member| self.occupants[&member.seat].retiring);
        leavers.extend(stayers.drain(target.min(stayers.len())..));
        let joiners = self.queue.len().min(target - stayers.len());
        let mut size = stayers.len() + joiners;
        // The last member that has the state stays for one more step, to hand the state over.
        if !stayers.iter().any(|member| member.holds_state)
            && let Some(state_source) = leavers.iter().position(|member| member.holds_state)
            && size + 1 >= least.max(2)
        {
            leavers.remove(state_source);
            size += 1;
        }
        let leavers = leavers.iter().map(|member| member.seat).collect();
        EpochChange { leavers, joiners: if size >= least { joiners } else { 0 } }
    }

    /// Begins a new epoch. `cause` is `None` for a planned change.
    pub(super) fn regroup(&mut self, cause: Option<&Error>) {
        let EpochChange { leavers, joiners } = self.planned_change();
        let durable = &mut self.durable;
        let stays = |member: &DurableMember| member.holds_state && !leavers.contains(&member.seat);
        let is_state_lost = durable.step > 0 && !durable.members.iter().any(stays);
        let has_failed = is_state_lost && !durable.has_checkpoints();
        durable.epoch += 1;
        durable.fault = cause.map(|cause| (durable.epoch, cause.into())).or(durable.fault.take());
        for seat in self.queue.drain(..if has_failed { 0 } else { joiners }) {
            let occupant = self.occupants.entry(seat).or_default();
            occupant.since = durable.epoch;
            durable.members.push(DurableMember {
                seat,
                name: occupant.name.clone(),
                incarnation: occupant.contact.incarnation,
                address: occupant.contact.address.clone(),
                since: durable.epoch,
                holds_state: false,
            });
        }
        self.round = Round { number: 1, has_changed: true, ..Round::default() };
        if has_failed {
            let why = cause.map_or("they were all told to leave".into(), Error::to_string);
            let message = format!(
                "no member is left that has the state of step {}: {why}",
                self.durable.step
            );
            // The Kubernetes operator uses the kind to tell whether the program ended by itself.
            let has_left = cause.is_some_and(|cause| cause.kind() == ErrorKind::RankLeft);
            let kind = if has_left { ErrorKind::RankLeft } else { ErrorKind::RankLost };
            let fault = Fault::from(&Error::new(kind, message));
            self.durable.end = Some(End::Failed);
            self.durable.fault = Some((self.durable.epoch, fault));
        }
        self.announce(&leavers);
    }

    /// Ends the job, since its last step has been committed.
    pub(super) fn finish(&mut self) {
        self.durable.end = Some(End::Finished);
        self.durable.epoch += 1;
        self.durable.finishers =
            self.durable.members.iter().map(|member| member.name.clone()).collect();
        self.announce(&Vec::from_iter(self.occupants.keys().copied()));
    }

    /// Ends the job for a fault that a new epoch would not fix.
    pub(super) fn fail(&mut self, error: &Error) {
        if self.durable.end.is_none() {
            self.durable.end = Some(End::Failed);
            self.durable.fault = Some((self.durable.epoch, error.into()));
            self.announce(&[]);
        }
    }

    /// Removes `leavers`, saves the state, and sends everyone the job's status.
    fn announce(&mut self, leavers: &[Member]) {
        let step = self.durable.step;
        let first_holder = self.first_holder();
        self.note_dismissals(leavers);
        let is_state_gone = self.first_holder().is_none();
        if is_state_gone && self.durable.end.is_none() {
            // The job waits for new members, which say at which step they resume.
            self.durable.step = 0;
        }
        self.save();
        for &seat in leavers {
            self.send(seat, self.dismissal(step, is_state_gone && first_holder == Some(seat)));
            self.vacate(seat);
        }
        let status = self.status();
        let durable = &self.durable;
        let cause = durable.fault.as_ref().filter(|fault| fault.0 == durable.epoch);
        let cause = cause.map(|(_, fault)| format!(": {}", fault.message)).unwrap_or_default();
        let line = match durable.end {
            Some(End::Finished) => format!("the job has finished after {} steps", durable.step),
            Some(End::Failed) => format!("the job failed{cause}"),
            None => format!(
                "epoch {} has {} at step {}{cause}",
                durable.epoch,
                count(durable.members.len(), "member"),
                durable.step
            ),
        };
        self.log(line);
        self.broadcast(&status);
        if self.durable.end.is_some() {
            self.queue.clone().into_iter().for_each(|seat| self.send(seat, status.clone()));
        }
    }

    fn note_dismissals(&mut self, seats: &[Member]) {
        let durable = &mut self.durable;
        durable.members.retain(|member| !seats.contains(&member.seat));
        durable.dismissed.extend(
            seats.iter().map(|seat| (self.occupants[seat].contact.incarnation, durable.step)),
        );
        keep_latest(&mut durable.dismissed, durable.max_size);
    }

    /// The oldest member that has the job's state.
    pub(super) fn first_holder(&self) -> Option<Member> {
        self.durable.members.iter().find(|member| member.holds_state).map(|member| member.seat)
    }

    pub(super) fn dismissal(&self, step: u64, must_save: bool) -> ToMember {
        ToMember::Epoch(Epoch {
            number: self.durable.epoch.max(1),
            step,
            dismissed: true,
            must_save,
            finished: self.durable.end == Some(End::Finished) && step == self.durable.step,
            ..Epoch::default()
        })
    }

    /// The job's status as a message: the current epoch, or the fault that ended the job.
    pub(super) fn status(&self) -> ToMember {
        let durable = &self.durable;
        if let (Some(End::Failed), Some((_, fault))) = (durable.end, &durable.fault) {
            return ToMember::Notice(News::Fault(fault.clone()).into());
        }
        let cause = durable.fault.clone().filter(|fault| fault.0 == durable.epoch);
        ToMember::Epoch(Epoch {
            number: durable.epoch,
            step: durable.step,
            seats: durable.members.iter().map(|member| member.seat).collect(),
            since: durable.members.iter().map(|member| member.since).collect(),
            running: self.is_running(),
            cause: cause.map(|(_, fault)| fault),
            ..Epoch::default()
        })
    }

    /// Dismisses the process in `seat` at the next step boundary. It is dismissed at once if it is
    /// still waiting to join, or if the job is not taking steps.
    pub(super) fn retire(&mut self, seat: Member) {
        let Some(occupant) = self.occupants.get_mut(&seat) else { return };
        occupant.retiring = true;
        if occupant.since == 0 {
            self.send(seat, self.dismissal(self.durable.step, false));
            self.vacate(seat);
        } else if self.durable.end.is_none() && !self.is_running() {
            self.regroup(None);
        }
    }

    pub(super) fn start_if_enough(&mut self) {
        let durable = &self.durable;
        let waiting = self.queue.len() as u32;
        let is_gathered = durable.epoch > 0
            || waiting >= self.expected.min(durable.target_size)
            || self.now - self.queued_at >= FIRST_EPOCH_WAIT
                && self.queue.len() == self.occupants.len();
        let is_enough = durable.members.len() as u32 + waiting >= durable.min_size.max(1);
        if is_gathered && is_enough && durable.end.is_none() && !self.is_running() {
            self.regroup(None);
        }
    }

    /// Removes the members that `error` blames, and begins a new epoch without them.
    pub(super) fn drop_members(&mut self, error: &Error) {
        let seats: Vec<_> = error.ranks().iter().map(|&seat| seat as Member).collect();
        let gone: Vec<_> =
            self.durable.members.extract_if(.., |member| seats.contains(&member.seat)).collect();
        if error.kind() != ErrorKind::RankLeft {
            self.lost.extend(gone.iter().map(|member| member.name.clone()));
            keep_latest(&mut self.lost, self.durable.max_size);
        }
        let sessions: Vec<_> =
            seats.iter().filter_map(|seat| self.occupants.get(seat)?.session).collect();
        seats.iter().for_each(|&seat| self.vacate(seat));
        if !gone.is_empty() && self.durable.end.is_none() {
            // A reporter may not have learnt a newcomer's name yet.
            let mut message = error.to_string();
            for DurableMember { seat, name, .. } in &gone {
                if message.contains(&MemberNames::elastic([]).one(*seat)) {
                    message += &format!(" (seat {seat} is {name})");
                }
            }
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
