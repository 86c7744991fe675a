//! Matches messages with receives, and holds the data of messages that come first.
//!
//! The [`Mailbox`] only does the bookkeeping. The engine moves the data, and decides which senders a
//! receive accepts.

mod envelope;
mod queues;

pub use envelope::{Address, Envelope, MessageId};

use allrail_channels::{CallId, ChannelId};
use allrail_types::GroupId;
use allrail_wire::Header;
use queues::Queues;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// A message that came before its receive, and that no receive has finished with.
struct UnmatchedMessage {
    envelope: Envelope,
    /// How many unmatched messages came before this one.
    arrival: u64,
    /// The message's data, if the inbox had room for it.
    held: Option<Vec<u8>>,
    /// Whether all of that data has come.
    whole: bool,
    /// The receive that waits for the rest of the data.
    claimant: Option<CallId>,
}

/// The message numbers of one channel.
#[derive(Default)]
struct Counters {
    sent: u64,
    expected: u64,
    /// Envelopes that overtook an earlier one.
    ahead: BTreeMap<u64, Envelope>,
    /// How many envelopes have arrived whose data no call has begun to receive.
    awaiting_data: u64,
}

/// Where the data of a message is when a receive claims it.
pub enum Claimed {
    /// Still with the sender, so the receive must fetch the data itself.
    WithSender,
    /// On its way into the inbox.
    Arriving,
    /// In the inbox, and ready to be [released](Mailbox::release).
    Whole,
}

/// Messages that wait for a receive, and receives that wait for a message.
#[derive(Default)]
pub struct Mailbox {
    counters: FxHashMap<ChannelId, Counters>,
    unmatched: FxHashMap<MessageId, UnmatchedMessage>,
    /// The messages that no receive has claimed, in the order in which they came.
    unclaimed: Queues<MessageId>,
    /// Receives with no message, in the order in which they were posted.
    posted: Queues<CallId>,
    /// The messages that wait for room, by cost and arrival: if the first does not fit, none does.
    waiting_for_room: BTreeMap<(usize, u64), MessageId>,
    arrivals: u64,
    held_bytes: usize,
}

impl Mailbox {
    /// Numbers the next message that this member sends on `channel`.
    #[inline]
    pub fn next_id(&mut self, channel: ChannelId) -> MessageId {
        let counters = self.counters.entry(channel).or_default();
        counters.sent += 1;
        (channel, counters.sent - 1)
    }

    /// The number that the next message on `channel` will have: the next to be sent if `outgoing`, and
    /// otherwise the next to be matched. The latter is `None` if a later message has overtaken it.
    #[inline]
    pub fn peek_number(&self, channel: ChannelId, outgoing: bool) -> Option<u64> {
        let Some(counters) = self.counters.get(&channel) else { return Some(0) };
        if outgoing {
            Some(counters.sent)
        } else {
            counters.ahead.is_empty().then_some(counters.expected)
        }
    }

    /// Counts that next message, which has been sent or received directly.
    #[inline]
    pub fn skip_number(&mut self, channel: ChannelId, outgoing: bool) {
        let counters = self.counters.entry(channel).or_default();
        *(if outgoing { &mut counters.sent } else { &mut counters.expected }) += 1;
    }

    /// How many messages have come before their receives, in all.
    #[inline]
    pub fn early_arrivals(&self) -> u64 {
        self.arrivals
    }

    /// Reads the envelope in a frame that has come on `channel`.
    #[inline]
    pub fn read(
        &self,
        channel: ChannelId,
        header: &Header,
        payload: &[u8],
    ) -> Result<Envelope, &'static str> {
        let expected = self.counters.get(&channel).map_or(0, |counters| counters.expected);
        Envelope::read(channel, expected, header, payload).ok_or("a malformed envelope")
    }

    /// Returns `envelope` if it is the next in its sender's order. Otherwise it comes out of
    /// [`next_in_order`](Self::next_in_order) later. Fails if over `limit` wait for their data.
    #[inline]
    pub fn accept(
        &mut self,
        envelope: Envelope,
        limit: u64,
    ) -> Result<Option<Envelope>, &'static str> {
        let counters = self.counters.entry(envelope.id.0).or_default();
        if counters.awaiting_data > limit {
            return Err("more messages than it has credit for");
        }
        counters.awaiting_data += 1;
        if envelope.id.1 != counters.expected {
            counters.ahead.insert(envelope.id.1, envelope);
            return Ok(None);
        }
        counters.expected += 1;
        Ok(Some(envelope))
    }

    /// The next envelope in order on `channel`, if it has arrived ahead of its turn.
    #[inline]
    pub fn next_in_order(&mut self, channel: ChannelId) -> Option<Envelope> {
        let counters = self.counters.get_mut(&channel)?;
        counters.ahead.remove(&counters.expected).inspect(|_| counters.expected += 1)
    }

    /// Notes that a call has begun to receive the data of a message on `channel`.
    #[inline]
    pub fn begin_data(&mut self, channel: ChannelId) {
        self.counters.entry(channel).or_default().awaiting_data -= 1;
    }

    /// Adds a receive that has no message yet.
    #[inline]
    pub fn post(&mut self, address: Address, receive: CallId) {
        self.posted.push(address, receive);
    }

    /// Removes a posted receive.
    #[inline]
    pub fn unpost(&mut self, address: Address, receive: CallId) {
        self.posted.take(address, |other| other == receive);
    }

    /// The earliest posted receive at `address` for which `accepts` is true.
    #[inline]
    pub fn first_posted(
        &self,
        address: Address,
        accepts: impl Fn(CallId) -> bool,
    ) -> Option<CallId> {
        self.posted.first(address, accepts)
    }

    /// The earliest unclaimed message at `address` for whose channel `accepts` is true.
    #[inline]
    pub fn first_unclaimed(
        &self,
        address: Address,
        accepts: impl Fn(ChannelId) -> bool,
    ) -> Option<Envelope> {
        let id = self.unclaimed.first(address, |(channel, _)| accepts(channel))?;
        Some(self.unmatched[&id].envelope)
    }

    /// Keeps a message that matches no posted receive. Its data waits for room in the inbox.
    pub fn keep(&mut self, envelope: Envelope) {
        let arrival = self.arrivals;
        self.arrivals += 1;
        let message =
            UnmatchedMessage { envelope, arrival, held: None, whole: false, claimant: None };
        self.unmatched.insert(envelope.id, message);
        self.unclaimed.push(envelope.address, envelope.id);
        self.waiting_for_room.insert((envelope.cost(), arrival), envelope.id);
    }

    /// Allocates a buffer for the shortest waiting message, if that fits in an inbox of `capacity`
    /// bytes. The buffer keeps its address until the message is [released](Self::release).
    pub fn hold_next(&mut self, capacity: usize) -> Option<(Envelope, &mut [u8])> {
        let shortest = self.waiting_for_room.first_entry()?;
        let (cost, _) = *shortest.key();
        if cost > capacity - self.held_bytes {
            return None;
        }
        let message = self.unmatched.get_mut(&shortest.remove())?;
        self.held_bytes += cost;
        Some((message.envelope, message.held.insert(vec![0; message.envelope.bytes()])))
    }

    /// The messages that wait for room, shortest first.
    pub fn waiting_for_room(&self) -> impl Iterator<Item = &Envelope> {
        self.waiting_for_room.values().map(|id| &self.unmatched[id].envelope)
    }

    /// Gives an unclaimed message to `receive`.
    pub fn claim(&mut self, envelope: &Envelope, receive: CallId) -> Claimed {
        self.unclaimed.take(envelope.address, |other| other == envelope.id);
        let message = self.unmatched.get_mut(&envelope.id).expect("unclaimed messages are kept");
        message.claimant = Some(receive);
        if message.held.is_some() {
            return if message.whole { Claimed::Whole } else { Claimed::Arriving };
        }
        self.waiting_for_room.remove(&(envelope.cost(), message.arrival));
        self.unmatched.remove(&envelope.id);
        Claimed::WithSender
    }

    /// Notes that the receive that claimed this message has ended without it.
    #[inline]
    pub fn drop_claim(&mut self, id: MessageId) {
        if let Some(message) = self.unmatched.get_mut(&id) {
            message.claimant = None;
        }
    }

    /// Notes that all the data of a message has arrived. Returns whether to [release](Self::release) it
    /// from the inbox, because a receive waits for it or its group `is_dropped`.
    #[inline]
    pub fn mark_whole(&mut self, id: MessageId, is_dropped: impl Fn(GroupId) -> bool) -> bool {
        let Some(message) = self.unmatched.get_mut(&id) else { return false };
        message.whole = true;
        message.claimant.is_some() || is_dropped(message.envelope.address.0)
    }

    /// The messages of `group` that are whole in the inbox.
    pub fn whole_in(&self, group: GroupId) -> Vec<MessageId> {
        let whole = self.unmatched.values().filter(|message| message.whole);
        whole
            .filter(|message| message.envelope.address.0 == group)
            .map(|message| message.envelope.id)
            .collect()
    }

    /// Removes a whole message from the inbox. If a receive has claimed it, returns that and the data.
    pub fn release(&mut self, id: MessageId) -> Option<(CallId, Vec<u8>)> {
        let UnmatchedMessage { envelope, held, claimant, .. } = self.unmatched.remove(&id)?;
        self.held_bytes -= envelope.cost();
        if claimant.is_none() {
            self.unclaimed.take(envelope.address, |other| other == id);
        }
        claimant.zip(held)
    }

    /// Lets no receive claim the messages that have come so far. Forgets those that are not in the
    /// inbox, and returns their ids.
    pub fn stop_matching(&mut self) -> Vec<MessageId> {
        self.unclaimed = Queues::default();
        std::mem::take(&mut self.waiting_for_room)
            .into_values()
            .inspect(|id| _ = self.unmatched.remove(id))
            .collect()
    }

    /// Continues the numbers of `channel` from `number`, so that a test need not send billions of messages.
    #[doc(hidden)]
    pub fn skip_to(&mut self, channel: ChannelId, number: u64) {
        let counters = self.counters.entry(channel).or_default();
        counters.sent = number;
        counters.expected = number;
    }
}
