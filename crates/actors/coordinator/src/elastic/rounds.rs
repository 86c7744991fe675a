//! The exchanges that need every member: the rounds that form an epoch, and the vote on a step.

use super::{ElasticState, Round, ToMember};
use crate::action::{Action, MAX_CONTRIBUTION_BYTES, broadcast_interval};
use allrail_proto::{Commit, Contribution, Outcome, VOTE_ROUND, Vote, Waiting};
use allrail_types::{Error, ErrorKind, Member};
use std::time::Duration;

/// Members are told who is missing once they have waited this long.
const SLOW: Duration = Duration::from_secs(1);

impl ElasticState {
    fn takes_part(&self, seat: Member, epoch: u32) -> bool {
        self.is_running() && epoch == self.durable.epoch && self.occupants[&seat].since != 0
    }

    pub(super) fn contribute(
        &mut self,
        seat: Member,
        Contribution { round, value, epoch }: Contribution,
    ) {
        match self.round.number {
            _ if !self.takes_part(seat, epoch) => return,
            0 => {
                let message = "the coordinator was restarted while it formed";
                return self.regroup(Some(&Error::new(ErrorKind::System, message)));
            }
            number if round < number => return,
            number if round > number || value.len() > MAX_CONTRIBUTION_BYTES => {
                return self.violation(seat, "a contribution that is too early or too long");
            }
            _ => {}
        }
        let Round { number, parts, since, has_changed, .. } = &mut self.round;
        parts.insert(seat, value);
        *since = since.or(Some(self.now));
        *has_changed = true;
        if parts.len() == self.durable.members.len() {
            let values =
                self.durable.members.iter().filter_map(|member| parts.remove(&member.seat));
            let outcome = Outcome::new(round, values);
            *number = round + 1;
            *since = None;
            self.broadcast(&ToMember::Outcome(outcome.clone()));
            self.round.outcome = Some(outcome);
        }
    }

    pub(super) fn vote(&mut self, seat: Member, vote: Vote) {
        let Vote { epoch, step, approve, .. } = vote;
        let may_resume = self.durable.step == 0 && self.durable.has_checkpoints();
        if !self.takes_part(seat, epoch) || (step != self.durable.step && !may_resume) {
            return;
        }
        if !approve {
            // End the epoch: the others may be waiting in a call that this member will never make.
            let message = format!("{} has given step {step} up", self.occupants[&seat].name);
            return self.regroup(Some(&Error::blaming(ErrorKind::Aborted, &[seat], message)));
        }
        let Round { votes, since, has_changed, outcome, .. } = &mut self.round;
        votes.insert(seat, vote);
        *since = since.or(Some(self.now));
        *has_changed = true;
        if votes.len() < self.durable.members.len() {
            return;
        }
        let votes = std::mem::take(votes);
        *since = None;
        *outcome = None;
        // All have finished the step, so the silence is over or harmless. If not, it is reported again.
        self.unreachable_pairs.retain(|pair| !pair.is_silence);
        let step = step.saturating_add(1);
        let must_save = self.term == 0 || !self.durable.allows_unsaved_commits();
        self.durable.step = step;
        self.durable.members.iter_mut().for_each(|member| member.holds_state = true);
        let is_change_planned = !self.planned_change().is_empty();
        if votes.values().any(|vote| vote.last) {
            self.finish();
        } else if !is_change_planned || votes.values().any(|vote| vote.is_early) {
            if must_save {
                self.save();
            } else {
                self.actions.push_back(Action::AwaitLease);
            }
            self.broadcast(&ToMember::Commit(Commit { step, is_change_planned }));
        } else {
            self.regroup(None);
        }
    }

    /// Tells waiting processes who is missing from a slow round, or how many could be members.
    pub(super) fn report_waits(&mut self) {
        let Round { number, parts, votes, since, has_changed, told_at, .. } = &mut self.round;
        let is_slow = since.is_some_and(|since| self.now - since >= SLOW);
        let is_due = self.now - *told_at >= broadcast_interval(self.occupants.len()).max(SLOW / 4);
        if !*has_changed || !is_due {
            return;
        }
        // A round that is not slow yet needs another update when it becomes slow.
        *has_changed = since.is_some() && !is_slow;
        *told_at = self.now;
        let seats = self.durable.members.iter().map(|member| member.seat);
        let mut missing: Vec<_> =
            seats.filter(|seat| !parts.contains_key(seat) && !votes.contains_key(seat)).collect();
        missing.sort_unstable();
        let round = if votes.is_empty() { *number } else { VOTE_ROUND };
        let present = (self.durable.members.len() + self.queue.len()) as u32;
        let queue = ToMember::Waiting(Waiting { present, ..Waiting::default() });
        self.queue.clone().into_iter().for_each(|seat| self.send(seat, queue.clone()));
        if is_slow {
            self.broadcast(&ToMember::Waiting(Waiting { round, missing, present: 0 }));
        } else if !self.is_running() {
            self.broadcast(&queue);
        }
    }
}
