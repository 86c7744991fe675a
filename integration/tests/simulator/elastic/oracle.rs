//! Checks that all members agree on epochs, commits and the state.

use allrail_proto::Epoch;
use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub struct Oracle {
    /// Whether a takeover may commit a step, which then needs only the votes of those that stay.
    has_takeovers: bool,
    views: HashMap<u32, (Vec<u32>, Vec<u32>)>,
    /// The epoch, step and seat of each approving vote.
    approvals: HashSet<(u32, u64, u32)>,
    /// Whether the step was committed, by epoch and step.
    decisions: HashMap<(u32, u64), bool>,
    /// By step: the epoch in which it was committed, and the state after it.
    history: HashMap<u64, (u32, u32)>,
}

impl Oracle {
    pub fn new(has_takeovers: bool) -> Self {
        Self { has_takeovers, ..Self::default() }
    }

    pub fn epochs(&self) -> u64 {
        self.views.len() as u64
    }

    pub fn steps(&self) -> u64 {
        self.history.keys().max().map_or(0, |last| last + 1)
    }

    pub fn is_committed(&self, step: u64) -> bool {
        self.history.contains_key(&step)
    }

    pub fn entered(&mut self, epoch: &Epoch) {
        let view = (epoch.seats.clone(), epoch.since.clone());
        let first = self.views.entry(epoch.number).or_insert(view.clone());
        assert_eq!(*first, view, "two views of epoch {}", epoch.number);
    }

    /// Checks the state with which a member begins `step`.
    pub fn began(&self, step: u64, state: u32) {
        let before =
            step.checked_sub(1).map(|before| self.history.get(&before).map(|entry| entry.1));
        assert!(
            before.is_none_or(|before| before == Some(state)),
            "step {step} begins with another state"
        );
    }

    pub fn approved(&mut self, epoch: u32, step: u64, seat: u32) {
        self.approvals.insert((epoch, step, seat));
    }

    /// Checks the decision that a member has heard, and its state afterwards.
    pub fn decided(&mut self, epoch: u32, step: u64, seat: u32, committed: bool, state: u32) {
        let first = *self.decisions.entry((epoch, step)).or_insert(committed);
        assert_eq!(first, committed, "members differ on step {step} in epoch {epoch}");
        if committed {
            let approves = |&seat: &u32| self.approvals.contains(&(epoch, step, seat));
            let voters = if self.has_takeovers { &[seat][..] } else { &self.views[&epoch].0 };
            assert!(voters.iter().all(approves), "step {step} is committed without a vote");
            let first = *self.history.entry(step).or_insert((epoch, state));
            assert_eq!(first, (epoch, state), "step {step} is committed twice");
        }
    }
}
