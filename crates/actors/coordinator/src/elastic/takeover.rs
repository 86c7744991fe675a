//! How a coordinator takes over from another that may still be running.
//!
//! Such coordinators share a record, which only the one with the latest *term* can write. It has
//! every epoch, but not every commit. So an earlier coordinator can begin no epoch, and the new one
//! must stop it from committing steps in the recorded one, and learn how many it has committed.
//!
//! One member is enough for both. A commit needs every member's vote, and a member that has been
//! told of a term never votes in an earlier one. If that member has already approved its step, the
//! step is in doubt: the earlier coordinator may commit it yet. Unless another member shows that it
//! cannot, the new one commits that step too, and goes on with only the members that approved it.
//!
//! If no member comes, the new coordinator waits until the earlier one's lease has ended.

use super::{DurableState, ElasticState, ToMember};
use crate::action::{Action, Session};
use crate::admission::{Refusal, refuse};
use allrail_proto::Application;
use allrail_types::{Error, ErrorKind, Member};
use std::collections::BTreeSet;
use std::time::Duration;

/// The most members whose fate the cause of the next epoch describes.
const MAX_NAMED: usize = 4;

/// A takeover in progress. It admits nobody, so there are no streams and no epochs meanwhile.
#[derive(Default)]
pub(super) struct Takeover {
    /// The members that have approved the step in doubt.
    approvers: BTreeSet<Member>,
    /// The members whose processes have ended.
    pub ended: BTreeSet<Member>,
    rival_lease: Duration,
}

impl ElasticState {
    /// Resumes from a shared record, at time zero, as the coordinator of `term`, which is not zero.
    /// An earlier coordinator that keeps all of its members may commit for `rival_lease` more.
    pub fn take_over(durable: DurableState, seed: u64, term: u32, rival_lease: Duration) -> Self {
        // While a member lacks the state, every commit is saved, so none is in doubt. With no
        // members, the rival is that of an earlier job.
        let is_needed = durable.allows_unsaved_commits()
            || durable.members.is_empty() && !rival_lease.is_zero();
        let takeover = is_needed.then(|| Takeover { rival_lease, ..Takeover::default() });
        Self { term, takeover, ..Self::new(durable, seed) }
    }

    /// Lets a hello pass only if it shows that its process will not return to an earlier term.
    pub(super) fn check_term(&mut self, session: Session, term: u32) -> Result<(), Refusal> {
        if term > self.term {
            refuse!(NotYet, "another coordinator has taken over")
        }
        if term < self.term {
            self.actions.push_back(Action::Send(session, ToMember::Term(self.term)));
            refuse!(NotYet, "the coordinator is new")
        }
        Ok(())
    }

    pub(super) fn check_taken_over(&self) -> Result<(), Refusal> {
        if self.takeover.is_some() {
            refuse!(NotYet, "it is taking over from an earlier coordinator")
        }
        Ok(())
    }

    /// Learns the number of steps from a member's hello. Refuses it for now if that is in doubt.
    pub(super) fn hear_member(&mut self, seat: Member, hello: &Application) -> Result<(), Refusal> {
        let Some(takeover) = &mut self.takeover else { return Ok(()) };
        self.occupants.entry(seat).or_default().liveness.heard = self.now;
        let is_current = hello.epoch == self.durable.epoch;
        let is_level = takeover.approvers.is_empty() || hello.step == self.durable.step;
        if is_current {
            self.durable.step = self.durable.step.max(hello.step);
        }
        if is_current && is_level && hello.has_approved && hello.step == self.durable.step {
            takeover.approvers.insert(seat);
            if takeover.approvers.len() == self.durable.members.len() {
                self.end_takeover_if_due();
            }
        } else {
            self.takeover = None;
        }
        self.check_taken_over()
    }

    /// Ends the takeover once each member has approved the step in doubt, or can be dropped.
    pub(super) fn end_takeover_if_due(&mut self) {
        let Some(Takeover { approvers, ended, rival_lease }) = &self.takeover else { return };
        if approvers.is_empty() && ended.is_empty() && self.now < *rival_lease {
            return;
        }
        let seats = self.durable.members.iter().map(|member| member.seat);
        let absent: Vec<_> = seats.filter(|seat| !approvers.contains(seat)).collect();
        let cause = |&seat: &Member| match ended.contains(&seat) {
            true => Some(self.ended_error(seat)),
            false => self.silence_error(seat, &self.occupants[&seat]),
        };
        let Some(causes) = absent.iter().map(cause).collect::<Option<Vec<_>>>() else { return };
        self.durable.step += u64::from(!approvers.is_empty());
        self.takeover = None;
        if !absent.is_empty() {
            let causes: Vec<_> = causes.iter().take(MAX_NAMED).map(Error::to_string).collect();
            self.drop_members(&Error::blaming(ErrorKind::RankLost, &absent, causes.join("; ")));
        }
    }
}
