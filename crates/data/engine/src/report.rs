//! The engine's state, for status reports.

use crate::Engine;
use crate::call::RunningCall;
use crate::request::Finished;
use allrail_types::{GroupId, Member};

/// How far this member has got in one group.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The group.
    pub group: GroupId,
    /// How many collectives this member has submitted.
    pub made: u64,
    /// How many of those have finished.
    pub finished: u64,
}

/// A running collective, or an open message.
pub struct Unfinished<'a, T> {
    /// The call's description and timing so far.
    pub call: Finished<'a, T>,
    /// The members of the call's group, by rank.
    pub members: &'a [Member],
    /// The members that the call needs something from next. Empty for a receive from any rank.
    pub peers: Vec<Member>,
    /// The tag, if the call is a send or a receive.
    pub tag: Option<u64>,
}

/// A message that no receive has asked for, and for which the inbox has no room.
#[derive(Clone, Copy, Debug)]
pub struct BlockedMessage {
    /// The member that sent the message.
    pub sender: Member,
    /// The group in which it was sent.
    pub group: GroupId,
    /// The message's tag.
    pub tag: u64,
    /// The length of the message's data.
    pub bytes: usize,
}

impl<T> RunningCall<T> {
    /// Summarises the call, and takes its error. `None` for one of the engine's own receives.
    #[inline]
    pub(crate) fn summary(&mut self) -> Option<Finished<'_, T>> {
        Some(Finished {
            bytes: self.executor.memory.bytes(),
            ticket: self.ticket.as_mut()?,
            error: self.error.take(),
            call: &self.description,
            group: self.group,
            epoch: self.epoch,
            sequence: self.sequence,
            rank: self.rank,
            ranks: self.executor.plan.ranks,
            algorithm: self.executor.plan.algorithm,
            timing: &self.timing,
        })
    }
}

impl<T> Engine<T> {
    /// How far this member has got in each group.
    pub fn progress(&self) -> impl Iterator<Item = Progress> {
        self.groups.iter().map(|group| Progress {
            group: group.id,
            made: group.submitted,
            finished: group.completed,
        })
    }

    /// Calls `visit` for each running collective, and then for each open message.
    pub fn unfinished(&mut self, mut visit: impl FnMut(Unfinished<'_, T>)) {
        let running = self.groups.iter().filter_map(|group| group.queue.front().copied());
        for id in running.chain(self.open_messages()) {
            let call = &mut self.calls[id as usize];
            // These calls have no error, so `summary` cannot take one away.
            let Some(group) = call.ticket.as_ref().map(|_| &self.groups[call.index]) else {
                continue;
            };
            let mut peers: Vec<_> = match call.message {
                Some(_) => {
                    call.description.root.iter().map(|&rank| group.members[rank as usize]).collect()
                }
                None => call.awaited(group).collect(),
            };
            peers.sort_unstable();
            peers.dedup();
            let tag = call.message.map(|state| state.options.tag);
            if let Some(summary) = call.summary() {
                visit(Unfinished { call: summary, members: &group.members, peers, tag });
            }
        }
    }

    /// The messages whose senders are blocked because the inbox has no room, shortest first.
    pub fn blocked_messages(&self) -> impl Iterator<Item = BlockedMessage> {
        self.mailbox.waiting_for_room().map(|envelope| BlockedMessage {
            sender: self.channels.member(envelope.id.0),
            group: envelope.address.0,
            tag: envelope.address.1,
            bytes: envelope.bytes(),
        })
    }

    /// The members for which frames are queued or in flight.
    pub fn sending_to(&self) -> impl Iterator<Item = Member> {
        self.channels.sending_to().into_iter()
    }

    /// The payload bytes that `rail` has sent and received.
    pub fn totals(&self, rail: usize) -> [u64; 2] {
        self.channels.totals()[rail]
    }
}
