//! Ends calls early: all of them when the job fails, and those that need a member that has left.

use crate::Engine;
use crate::call::CallId;
use crate::group::{CompletedCalls, GroupIndex, completed_in};
use crate::request::{Details, Request};
use crate::stash::PieceId;
use allrail_types::{Error, ErrorKind, GroupId, Member, Operation, Result};

impl<T> Engine<T> {
    /// The first cause of failure, if there has been one.
    pub fn health(&self) -> Option<&Error> {
        self.groups.first_refusal.as_ref().or(self.failure.as_ref())
    }

    /// Fails if no call of any group can be made any more.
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

    /// Fails every call, now and from now on. Only the first error counts. If that is a lost rank,
    /// data that has arrived is kept for the calls that it completes.
    ///
    /// # Safety
    /// Every link must be fenced, and none attached afterwards.
    pub unsafe fn fail(&mut self, error: Error) {
        self.closing |= error.kind() == ErrorKind::Closed;
        let error = self.failure.get_or_insert(error).clone();
        self.ready.clear();
        if !self.keeps_arrived_data() {
            self.stash.clear();
        }
        self.channels.close(None);
        self.relays.clear();
        self.withdraw_all(&error);
        if !self.keeps_arrived_data() {
            self.clear_mailbox();
        }
    }

    /// A rank may exit as soon as it has sent, and that is no reason to drop what it sent.
    pub(crate) fn keeps_arrived_data(&self) -> bool {
        let is_loss = |error: &Error| error.kind() == ErrorKind::RankLost;
        self.failure.as_ref().is_some_and(is_loss) && !self.closing && !self.disagreed
    }

    /// Whether the job has failed, but the senders of all that this call receives may have finished.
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
            && (!self.rules.strict || matches!(request.details, Details::Message(_)))
    }

    /// Runs the call that was just submitted on the data that has arrived, and fails it if that is not enough.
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

    /// Closes every channel, once it has drained and left.
    ///
    /// # Safety
    /// Every link but those that it only relays must be fenced.
    pub unsafe fn retire(&mut self) {
        self.channels.close(None);
    }

    /// Whether it has found a reason to end the job, and has yet to hear the verdict.
    pub fn awaits_verdict(&self) -> bool {
        self.disagreed && !self.has_failed()
    }

    /// Whether `member` has [`departed`](Self::departed).
    pub fn has_left(&self, member: Member) -> bool {
        self.groups.leavers.contains_key(&member)
    }

    /// Refuses further calls, cancels the receives that have no message, asks for every outstanding
    /// acknowledgement, and returns the peers that owe one.
    pub fn drain(&mut self) -> Vec<Member> {
        self.closing = true;
        for id in self.open_messages() {
            if self.calls[id as usize].transit.is_some_and(|transit| transit.channel.is_none()) {
                self.withdraw(id, Error::closed());
            }
        }
        // Senders otherwise learn from the departure, which may be waiting for them to leave first.
        if self.is_busy() {
            self.decline_unmatched();
        }
        self.channels.drain()
    }

    /// How many calls this member has completed in each group, for its peers to know when it leaves.
    pub fn tally(&self) -> Vec<(GroupId, u64)> {
        self.groups.tally()
    }

    /// `member` has left with this [`tally`](Self::tally), and all that it sent has come. The
    /// calls that it did not make fail, and the others go on.
    ///
    /// # Safety
    /// The links to it must be fenced, and none attached afterwards.
    pub unsafe fn departed(&mut self, member: Member, tally: CompletedCalls) {
        self.channels.close(Some(member));
        for index in self.groups.indices() {
            if let Some(first) = self.groups[index].first_without(member, &tally) {
                self.end_group(index, first, member);
            }
        }
        self.groups.leavers.insert(member, tally);
        // Twice, since a send may be about to announce its last piece.
        for _ in 0..2 {
            self.open_messages().into_iter().for_each(|id| self.end_if_deserted(id));
            self.advance();
        }
    }

    /// A peer has found that this call needs `leaver`, and has given it up.
    pub fn deserted(&mut self, group: GroupId, sequence: u64, leaver: Member) {
        if let Some(index) = self.groups.index_of(group) {
            self.end_group(index, sequence, leaver);
        }
    }

    /// Fails a group's calls from `first` on.
    fn end_group(&mut self, index: GroupIndex, first: u64, leaver: Member) {
        let group = &mut self.groups[index];
        if !group.end(first, leaver) {
            return;
        }
        let kept = group.queue.partition_point(|&id| self.calls[id as usize].sequence < first);
        let id = group.id;
        let error = group.refusal(first, &self.names).expect("it was just set");
        for call in group.queue.split_off(kept) {
            let error = self.groups.refused(index, error.clone());
            self.withdraw(call, error);
        }
        self.discard_early(id, |sequence| sequence.wrapping_sub(first as u32) as i32 >= 0);
    }

    /// Ends the collectives that wait for a leaver, since all that it sent has come.
    pub(crate) fn end_waits_for_leavers(&mut self) {
        if self.groups.leavers.is_empty() || self.disagreed {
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
                // Had it not completed this call, the call would have been refused. So it made another.
                self.disagree(call.group, call.sequence, leaver);
            } else {
                self.end_group(index, call.sequence, leaver);
            }
        }
    }

    /// Gives back the credit of early frames whose calls will never be made.
    pub(crate) fn discard_early(&mut self, group: GroupId, dead: impl Fn(u32) -> bool) {
        let all = PieceId::of_calls(group.0, 0..=u32::MAX);
        for (piece, early) in self.stash.extract_if(all, |_, early| dead(early.header.sequence)) {
            self.channels.consume(piece.peer, &early.header);
        }
    }

    /// Stops a call that is in no queue. It finishes once its loans are back.
    pub(crate) fn withdraw(&mut self, id: CallId, error: Error) {
        let call = &mut self.calls[id as usize];
        call.error = Some(error);
        if call.executor.is_running() {
            self.ready.retain(|step| step.call != id);
        }
        if call.loans == 0 { self.settle(id) } else { self.channels.withdraw(id) }
    }
}
