//! The exchanges that need every member: the rounds that form an epoch, and the vote on a step.

use super::{ElasticState, Out};
use crate::state::{MAX_CONTRIBUTION_BYTES, news_interval};
use allrail_proto::{Commit, Contribution, Outcome, VOTE_ROUND, Vote, Waiting};
use allrail_types::{Error, ErrorKind, Member};
use std::collections::BTreeMap;
use std::time::Duration;

/// Members are told who is missing once they have waited this long.
const SLOW: Duration = Duration::from_secs(1);

/// The round or vote in progress.
#[derive(Default)]
pub(super) struct Round {
    /// Zero if unknown, because the coordinator has restarted since the epoch began.
    number: u32,
    parts: BTreeMap<Member, Vec<u8>>,
    /// The approvals so far, and whether each says that the step is the last.
    votes: BTreeMap<Member, bool>,
    /// The previous round's outcome, to repeat to a member that reconnects.
    pub outcome: Option<Outcome>,
    /// When the first part or vote came.
    since: Option<Duration>,
    /// Whether waiting processes are due an update, and when they last got one.
    pub is_news: bool,
    told_at: Duration,
}

impl Round {
    pub fn first() -> Self {
        Self { number: 1, is_news: true, ..Self::default() }
    }
}

impl ElasticState {
    fn takes_part(&self, seat: Member, epoch: u32) -> bool {
        self.is_running() && epoch == self.ledger.epoch && self.tenants[&seat].since != 0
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
        let Round { number, parts, since, is_news, .. } = &mut self.round;
        parts.insert(seat, value);
        *since = since.or(Some(self.now));
        *is_news = true;
        if parts.len() == self.ledger.members.len() {
            let values = self.ledger.members.iter().filter_map(|member| parts.remove(&member.seat));
            let outcome = Outcome { round, values: values.collect() };
            *number = round + 1;
            *since = None;
            self.tell_members(&Out::Outcome(outcome.clone()));
            self.round.outcome = Some(outcome);
        }
    }

    pub(super) fn vote(&mut self, seat: Member, Vote { epoch, step, approve, last }: Vote) {
        if !self.takes_part(seat, epoch) || step != self.ledger.step {
            return;
        }
        if !approve {
            // End the epoch: the others may be waiting in a call that this member will never make.
            let message =
                format!("rank {seat} ({}) has given step {step} up", self.tenants[&seat].name);
            return self.regroup(Some(&Error::blaming(ErrorKind::Aborted, &[seat], message)));
        }
        let Round { votes, since, is_news, outcome, .. } = &mut self.round;
        votes.insert(seat, last);
        *since = since.or(Some(self.now));
        *is_news = true;
        if votes.len() < self.ledger.members.len() {
            return;
        }
        let last = std::mem::take(votes).into_values().any(|last| last);
        *since = None;
        *outcome = None;
        self.ledger.step = step + 1;
        self.ledger.members.iter_mut().for_each(|member| member.holds_state = true);
        if last {
            self.finish();
        } else if self.plan().is_empty() {
            self.save();
            self.tell_members(&Out::Commit(Commit { step: step + 1 }));
        } else {
            self.regroup(None);
        }
    }

    /// Tells waiting processes who is missing from a slow round, or how many could be members.
    pub(super) fn tell_of_waits(&mut self) {
        let Round { number, parts, votes, since, is_news, told_at, .. } = &mut self.round;
        let is_slow = since.is_some_and(|since| self.now - since >= SLOW);
        let has_rested = self.now - *told_at >= news_interval(self.tenants.len()).max(SLOW / 4);
        if !*is_news || !has_rested {
            return;
        }
        // A round that is not slow yet needs another update when it becomes slow.
        *is_news = since.is_some() && !is_slow;
        *told_at = self.now;
        let seats = self.ledger.members.iter().map(|member| member.seat);
        let mut missing: Vec<_> =
            seats.filter(|seat| !parts.contains_key(seat) && !votes.contains_key(seat)).collect();
        missing.sort_unstable();
        let round = if votes.is_empty() { *number } else { VOTE_ROUND };
        let present = (self.ledger.members.len() + self.queue.len()) as u32;
        let queue = Out::Waiting(Waiting { present, ..Waiting::default() });
        self.queue.clone().into_iter().for_each(|seat| self.send(seat, queue.clone()));
        if is_slow {
            self.tell_members(&Out::Waiting(Waiting { round, missing, present: 0 }));
        } else if !self.is_running() {
            self.tell_members(&queue);
        }
    }
}
