//! Ends calls early: all of them when the job fails, and those that need a *leaver*, which is a member
//! that has left the job in good order.

use crate::Engine;
use crate::call::CallId;
use crate::early_frames::PieceId;
use crate::group::{CompletedCalls, GroupIndex, completed_in};
use crate::request::{Details, Request};
use allrail_types::{Error, ErrorKind, GroupId, Member, Operation, Result};

impl<T> Engine<T> {
    /// The first cause of failure, if there has been one.
    pub fn health(&self) -> Option<&Error> {
        self.groups.first_refusal.as_ref().or(self.failure.as_ref())
    }

    /// Fails if the job has failed, or this member is closing.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        match &self.failure {
            Some(error) => Err(error.clone()),
            None if self.closing => Err(Error::closed()),
            None => Ok(()),
        }
    }

    /// Whether [`fail`](Self::fail) has been called.
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether failing with `error` ends the links to `peer`, or the relayed ones if that is `None`.
    pub fn failure_ends_links(&self, error: &Error, peer: Option<Member>) -> bool {
        let is_blamed = |member: Member| error.ranks().contains(&(member as usize));
        let is_first_loss = error.kind() == ErrorKind::RankLost && !self.has_failed();
        let keeps_links = self.may_shrink && is_first_loss && !self.closing && !self.fault_reported;
        !keeps_links || is_blamed(self.me) || peer.is_some_and(is_blamed)
    }

    /// Fails every call, present and future. Only the first error counts. If that error is a lost rank,
    /// data that has already arrived is kept, so calls that need nothing more can still succeed.
    ///
    /// # Safety
    /// The links that [`failure_ends_links`](Self::failure_ends_links) selects must be fenced.
    pub unsafe fn fail(&mut self, error: Error) {
        if self.failure_ends_links(&error, None) {
            self.channels.close(None);
            self.relays.clear();
        } else {
            let lost = error.ranks().iter().map(|&rank| rank as Member);
            let world = self.groups[GroupIndex::WORLD].members.len() as Member;
            lost.filter(|&peer| peer < world).for_each(|peer| self.channels.close(Some(peer)));
        }
        self.closing |= error.kind() == ErrorKind::Closed;
        let error = self.failure.get_or_insert(error).clone();
        self.ready.clear();
        if !self.keeps_arrived_data() {
            self.early_frames.clear();
        }
        self.withdraw_all(&error);
        if !self.keeps_arrived_data() {
            self.clear_mailbox();
        }
    }

    /// Whether received data outlives the failure. A rank may exit as soon as it has sent its data.
    pub(crate) fn keeps_arrived_data(&self) -> bool {
        let is_loss = |error: &Error| error.kind() == ErrorKind::RankLost;
        self.failure.as_ref().is_some_and(is_loss) && !self.closing && !self.fault_reported
    }

    /// Whether this call might succeed though the job has failed, because its senders may have
    /// finished.
    pub(crate) fn may_have_arrived(&self, request: &Request<'_>) -> bool {
        use Operation as O;
        let group = &self.groups[request.group];
        let is_root = request.call.root == Some(group.rank);
        self.keeps_arrived_data()
            && match request.call.operation {
                O::Broadcast | O::Scatter | O::ScatterUneven => !is_root,
                O::Reduce | O::Gather | O::GatherUneven => is_root && group.members.len() > 1,
                operation => operation == O::Receive,
            }
            && (!self.config.strict || matches!(request.details, Details::Message(_)))
    }

    /// Runs a newly submitted call on the data that has arrived, and fails it if that is not enough.
    #[cold]
    pub(crate) fn finish_from_arrived_data(&mut self) {
        while self.advance() {}
        self.failure.clone().into_iter().for_each(|error| self.withdraw_all(&error));
    }

    pub(crate) fn withdraw_all(&mut self, error: &Error) {
        let queued = self
            .groups
            .indices()
            .into_iter()
            .flat_map(|index| std::mem::take(&mut self.groups[index].queue));
        for id in queued.collect::<Vec<_>>().into_iter().chain(self.open_messages()) {
            self.withdraw(id, error.clone());
        }
        self.advance();
    }

    /// Closes every channel, after this member has drained them and left the job.
    ///
    /// # Safety
    /// Every link must be fenced, except those that this member only relays.
    pub unsafe fn retire(&mut self) {
        self.channels.close(None);
    }

    /// Whether the engine has reported a disagreement or a violation, but the job has not failed yet.
    pub fn awaits_failure(&self) -> bool {
        self.fault_reported && !self.has_failed()
    }

    /// Whether [`on_member_left`](Self::on_member_left) has been called for `member`.
    pub fn has_left(&self, member: Member) -> bool {
        self.groups.leavers.contains_key(&member)
    }

    /// Refuses further calls, cancels the receives that have no message, and asks for every outstanding
    /// acknowledgement. Returns the peers that owe one.
    pub fn drain(&mut self) -> Vec<Member> {
        self.closing = true;
        for id in self.open_messages() {
            if self.calls[id as usize].message.is_some_and(|state| state.channel.is_none()) {
                self.withdraw(id, Error::closed());
            }
        }
        // Otherwise the senders learn only when this member leaves, which may be waiting for them.
        if self.is_busy() {
            self.decline_unmatched();
        }
        self.channels.drain()
    }

    /// How many calls this member has completed in each group. Its peers are told this when it leaves.
    pub fn completed_calls(&self) -> Vec<(GroupId, u64)> {
        self.groups.completed_calls()
    }

    /// Handles the departure of `member`, all of whose frames have arrived. The calls that it has not
    /// `completed` fail, and the others go on.
    ///
    /// # Safety
    /// The links to `member` must be fenced, and none attached afterwards.
    pub unsafe fn on_member_left(&mut self, member: Member, completed: CompletedCalls) {
        self.channels.close(Some(member));
        for index in self.groups.indices() {
            if let Some(first) = self.groups[index].first_missed_by(member, &completed) {
                self.end_group(index, first, member);
            }
        }
        self.groups.leavers.insert(member, completed);
        // Twice, since a send may be about to make the request to send its last piece.
        for _ in 0..2 {
            self.open_messages().into_iter().for_each(|id| self.fail_if_peer_left(id));
            self.advance();
        }
    }

    /// Fails a group's calls from `sequence` on, because a peer has found that they need `leaver`.
    pub fn fail_calls_from(&mut self, group: GroupId, sequence: u64, leaver: Member) {
        if let Some(index) = self.groups.index_of(group) {
            self.end_group(index, sequence, leaver);
        }
    }

    /// Fails a group's calls from `first` on.
    fn end_group(&mut self, index: GroupIndex, first: u64, leaver: Member) {
        let group = &mut self.groups[index];
        if !group.refuse_from(first, leaver) {
            return;
        }
        let kept = group.queue.partition_point(|&id| self.calls[id as usize].sequence < first);
        let id = group.id;
        let error = group.refusal(first, &self.names).expect("it was just set");
        for call in group.queue.split_off(kept) {
            let error = self.groups.note_refusal(index, error.clone());
            self.withdraw(call, error);
        }
        self.discard_early(id, |sequence| sequence.wrapping_sub(first as u32) as i32 >= 0);
    }

    /// Ends the collectives that wait for a leaver. They cannot finish, since all its frames have
    /// arrived.
    pub(crate) fn end_waits_for_leavers(&mut self) {
        if self.groups.leavers.is_empty() || self.fault_reported {
            return;
        }
        for index in self.groups.indices() {
            let group = &self.groups[index];
            let Some(call) = group.queue.front().map(|&id| &self.calls[id as usize]) else {
                continue;
            };
            let Some(leaver) = call.awaited(group).find(|&peer| self.has_left(peer)) else {
                continue;
            };
            if completed_in(&self.groups.leavers[&leaver], group.id).is_some() {
                // The call was not refused, so the leaver completed it, but with another description.
                self.report_disagreement(call.group, call.sequence, leaver);
            } else {
                self.end_group(index, call.sequence, leaver);
            }
        }
    }

    /// Drops the early frames of calls that will never be made, and frees their credit.
    pub(crate) fn discard_early(&mut self, group: GroupId, is_abandoned: impl Fn(u32) -> bool) {
        let all = PieceId::of_calls(group.0, 0..=u32::MAX);
        for (piece, early) in
            self.early_frames.extract_if(all, |_, early| is_abandoned(early.header.sequence))
        {
            self.channels.consume(piece.peer, &early.header);
        }
    }

    /// Fails a call that is in no queue. The call finishes once nothing refers to its buffers.
    pub(crate) fn withdraw(&mut self, id: CallId, error: Error) {
        let call = &mut self.calls[id as usize];
        call.error = Some(error);
        if call.executor.is_running() {
            self.ready.retain(|step| step.call != id);
        }
        if call.buffer_refs == 0 { self.finish_if_done(id) } else { self.channels.withdraw(id) }
    }
}
