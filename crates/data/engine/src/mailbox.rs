//! Messages that wait for a receive, and receives that wait for a message.

use crate::call::CallId;
use allrail_channels::ChannelId;
use allrail_types::{DType, GroupId};
use allrail_wire::{Header, widen};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};

/// Names a message among all that this member gets, or among all that it sends.
pub type MessageId = (ChannelId, u64);

/// What a receive must name, beside the sender.
pub type Address = (GroupId, u64);

/// What a message says of itself.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub id: MessageId,
    pub address: Address,
    pub dtype: DType,
    pub count: u64,
    pub acknowledged: bool,
}

impl Envelope {
    /// Its frame. The payload is short enough to share a cache line with the header.
    #[inline]
    pub fn frame(&self) -> (Header, [u8; 8]) {
        let header = Header {
            group: self.address.0.0,
            sequence: self.id.1 as u32,
            digest: self.address.1,
            segment: self.dtype.code(),
            slot: self.acknowledged.into(),
            ..Header::default()
        };
        (header, self.count.to_le_bytes())
    }

    /// Its frame has only the low half of its number, which is near the `expected` one.
    #[inline]
    pub fn read(
        channel: ChannelId,
        expected: u64,
        header: &Header,
        payload: &[u8],
    ) -> Option<Self> {
        Some(Self {
            id: (channel, widen(header.sequence, expected)),
            address: (GroupId(header.group), header.digest),
            dtype: DType::from_code(header.segment)
                .filter(|dtype| (1..=4096).contains(&dtype.size()))?,
            count: u64::from_le_bytes(payload.try_into().ok()?),
            acknowledged: header.slot != 0,
        })
    }

    pub fn bytes(&self) -> usize {
        (self.count as usize).saturating_mul(self.dtype.size())
    }

    /// What holding it takes from the budget, bookkeeping included.
    pub fn cost(&self) -> usize {
        self.bytes().saturating_add(256)
    }
}

/// A message that no receive has finished with.
pub struct UnmatchedMessage {
    pub envelope: Envelope,
    /// How many unmatched messages came before it.
    pub arrival: u64,
    /// Its data, if there was room to take it in.
    pub held: Option<Vec<u8>>,
    /// Whether all of that has come.
    pub whole: bool,
    /// The receive that waits for the rest.
    pub claimant: Option<CallId>,
}

#[derive(Default)]
pub struct Counters {
    pub sent: u64,
    pub expected: u64,
    /// Envelopes that overtook an earlier one.
    ahead: BTreeMap<u64, Envelope>,
    /// Envelopes whose data has not been taken in.
    pub unheld: u64,
}

impl Counters {
    /// Returns the envelope if it is the next in the order in which they were sent, and else keeps it.
    #[inline]
    pub fn accept(&mut self, envelope: Envelope) -> Option<Envelope> {
        self.unheld += 1;
        if envelope.id.1 != self.expected {
            self.ahead.insert(envelope.id.1, envelope);
            return None;
        }
        self.expected += 1;
        Some(envelope)
    }

    /// The next in that order, if it has been kept.
    #[inline]
    pub fn next(&mut self) -> Option<Envelope> {
        self.ahead.remove(&self.expected).inspect(|_| self.expected += 1)
    }
}

/// Queues by address, of which only those that hold something take memory.
pub struct Lines<V> {
    lines: FxHashMap<Address, VecDeque<V>>,
    /// An empty one, which saves the next its allocation.
    spare: VecDeque<V>,
}

impl<V> Default for Lines<V> {
    fn default() -> Self {
        Self { lines: FxHashMap::default(), spare: VecDeque::new() }
    }
}

impl<V: Copy> Lines<V> {
    pub fn push(&mut self, address: Address, value: V) {
        let spare = || std::mem::take(&mut self.spare);
        self.lines.entry(address).or_insert_with(spare).push_back(value);
    }

    pub fn first(&self, address: Address, wanted: impl Fn(V) -> bool) -> Option<V> {
        self.lines.get(&address)?.iter().copied().find(|&value| wanted(value))
    }

    /// Takes out the first value that is wanted.
    pub fn take(&mut self, address: Address, wanted: impl Fn(V) -> bool) -> Option<V> {
        let line = self.lines.get_mut(&address)?;
        let value = line.remove(line.iter().position(|&value| wanted(value))?);
        if line.is_empty() {
            self.spare = self.lines.remove(&address).unwrap_or_default();
        }
        value
    }
}

#[derive(Default)]
pub struct Mailbox {
    pub counters: FxHashMap<ChannelId, Counters>,
    pub unmatched: FxHashMap<MessageId, UnmatchedMessage>,
    /// The messages that no receive has claimed, in the order in which they came.
    pub unclaimed: Lines<MessageId>,
    /// Receives with no message, in the order in which they were posted.
    pub posted: Lines<CallId>,
    /// The messages that wait for room, by cost and arrival: if the first does not fit, none does.
    pub crowded_out: BTreeMap<(usize, u64), MessageId>,
    pub arrivals: u64,
    /// The calls that move messages out, and in.
    pub sending: FxHashMap<MessageId, CallId>,
    pub receiving: FxHashMap<MessageId, CallId>,
    pub held_bytes: usize,
    /// How many receives have been posted, to tell apart those that never get a message.
    pub receives: u64,
}

#[cfg(test)]
mod tests {
    use crate::{Details, Engine, GroupIndex, Helper, Limits, Memory, Message, Request, Rules};
    use allrail_rail::Span;
    use allrail_schedule::Position;
    use allrail_types::{Call, DType, Operation};

    /// Sends `byte` to its own rank, or receives into it, as far as that can go.
    fn post(engine: &mut Engine<()>, operation: Operation, tag: u64, byte: u8) -> Span {
        let output = Span::of_mut(vec![byte].leak());
        let request = Request {
            group: GroupIndex::WORLD,
            call: Call { root: Some(0), ..Call::new(operation, DType::U8, 1) },
            memory: Memory { input: None, output, helper: Helper::None },
            details: Details::Message(Message { tag, ..Message::default() }),
            timeout: None,
        };
        // SAFETY: the memory is leaked, and nothing else uses it.
        unsafe { engine.submit(&request, ()) }.unwrap();
        while engine.advance() {}
        output
    }

    #[test]
    fn a_message_can_wait_for_its_receive_while_four_billion_others_pass() {
        for inbox_bytes in [0, 1 << 20] {
            let mut engine = Engine::new(0, 1, Vec::new(), Default::default);
            let rules = Rules { limits: Limits::new(1 << 20, inbox_bytes, 1), ..Rules::default() };
            engine.configure(rules, vec![Position { host: 0, place: 0 }]);
            post(&mut engine, Operation::Send, 1, 11);
            let counters = engine.mailbox.counters.get_mut(&0).unwrap();
            counters.sent = 1 << 32;
            counters.expected = 1 << 32;
            post(&mut engine, Operation::Send, 2, 22);
            let received = [2, 1].map(|tag| post(&mut engine, Operation::Receive, tag, 0));
            for _ in 0..4 {
                assert!(engine.next_finished().unwrap().error.is_none());
            }
            // SAFETY: the calls have finished.
            assert_eq!(received.map(|span| unsafe { span.bytes() }[0]), [22, 11]);
        }
    }
}
