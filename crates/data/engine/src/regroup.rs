//! Takes an engine from one epoch of a job to the next.
//!
//! The channels between members that stay keep their links, frame numbers and credit. Frames of the old
//! epoch still travel on them, and are dropped on arrival.

use crate::{ElasticJobState, Engine, GroupIndex};
use allrail_types::{Error, Member, Result};
use std::sync::Arc;

impl<T> Engine<T> {
    /// The present epoch.
    pub fn epoch(&self) -> u32 {
        self.config.epoch
    }

    /// Fails if `epoch` has ended.
    #[inline]
    pub fn check_epoch(&self, epoch: u32) -> Result<()> {
        let ended = self.elastic.as_ref().filter(|_| epoch != self.config.epoch);
        ended.map_or(Ok(()), |elastic| Err(elastic.error.clone()))
    }

    /// Whether an elastic job has nobody on this seat.
    pub fn is_vacant(&self, seat: Member) -> bool {
        self.elastic.as_ref().is_some_and(|elastic| elastic.join_epochs[seat as usize] == 0)
    }

    /// Whether the member that the engine knows on `seat` is gone, according to the new `join_epochs`.
    /// If this member itself counts as new, so do all others.
    pub fn is_replaced(&self, seat: Member, join_epochs: &[u32]) -> bool {
        let has_changed = |seat: Member| {
            let known = self.elastic.as_ref().map(|elastic| elastic.join_epochs[seat as usize]);
            known.is_some_and(|known| known != 0 && known != join_epochs[seat as usize])
        };
        seat != self.me && (has_changed(seat) || has_changed(self.me))
    }

    /// Lets a fixed job [`regroup`](Self::regroup), with ranks that have all joined in epoch 1.
    pub fn prepare_to_shrink(&mut self, error: &Error) {
        let join_epochs = vec![1; self.groups[GroupIndex::WORLD].members.len()].into();
        self.elastic.get_or_insert(ElasticJobState { join_epochs, error: error.clone() });
    }

    /// Forgets the job's failure, once it has regrouped without the ranks at fault.
    pub fn clear_failure(&mut self) {
        self.failure = None;
        self.groups.first_refusal = None;
    }

    /// Whether a link is between the present members of the two seats. The upper half of its
    /// `generation` is the epoch in which it was dialled.
    pub fn is_current_link(&self, peer: Member, generation: u64) -> bool {
        let epoch = (generation >> 32) as u32;
        self.elastic.as_ref().is_none_or(|ElasticJobState { join_epochs, .. }| {
            let joined = join_epochs[peer as usize].max(join_epochs[self.me as usize]);
            // A fixed job dials its first links in epoch 0.
            epoch.max(1) >= joined
        })
    }

    /// Enters `epoch`. All calls of the previous epoch fail with `error`, including any made later.
    /// `join_epochs` has, by seat, the epoch in which its member joined, or zero if it is vacant.
    ///
    /// # Safety
    /// The links to every seat that [`is_replaced`](Self::is_replaced) must be fenced.
    pub unsafe fn regroup(&mut self, epoch: u32, join_epochs: Arc<[u32]>, error: Error) {
        for seat in 0..join_epochs.len() as Member {
            if self.is_replaced(seat, &join_epochs) {
                self.channels.close(Some(seat));
            }
        }
        self.config.epoch = epoch;
        self.fault_reported = false;
        self.channels.enter(epoch);
        for (piece, early) in std::mem::take(&mut self.early_frames) {
            self.channels.consume(piece.peer, &early.header);
        }
        self.mailbox.stop_matching();
        self.withdraw_all(&error);
        self.elastic = Some(ElasticJobState { join_epochs, error });
    }

    /// Prepares for the new epoch's traffic. No member may send any before all have called this.
    /// Returns false, and does nothing, while a rail still refers to the memory of an ended call.
    pub fn open_epoch(&mut self) -> bool {
        if self.is_busy() || self.has_failed() {
            return false;
        }
        self.clear_mailbox();
        for seat in 0..self.groups[GroupIndex::WORLD].members.len() as Member {
            if !self.is_vacant(seat) {
                self.channels.reopen(seat);
            }
        }
        true
    }
}
