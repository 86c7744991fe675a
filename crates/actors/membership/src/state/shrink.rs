//! A member's part in shrinking a fixed job.

use super::{Action, MembershipState};
use allrail_actor::{JobChange, Regroup};
use std::time::Duration;

impl MembershipState {
    /// Leaves the coordinator, and decides nothing more until [`shrink`](Self::shrink).
    pub fn suspend(&mut self) {
        self.go_without_coordinator();
        self.end();
    }

    /// Goes on with the members that `regroup` has, and forgets any failure.
    pub fn shrink(&mut self, regroup: Regroup, now: Duration) {
        let seats = (0..).zip(regroup.join_epochs.iter());
        self.left.extend(seats.filter(|&(_, &epoch)| epoch == 0).map(|(member, _)| member));
        self.welcome = None;
        self.has_ended = false;
        self.cause = None;
        self.unconfirmed.clear();
        self.held_fault = None;
        self.note_coordinator_heard(now);
        self.actions.push_back(Action::JobChange(JobChange::Shrunk(regroup)));
    }
}
