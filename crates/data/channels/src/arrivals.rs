//! A channel's receiving side: which frames have arrived, and the acknowledgements and credit to send back.

use crate::limits::MAX_REQUESTS_TO_SEND;
use allrail_wire::{Header, widen};
use std::collections::BTreeSet;

/// How far a frame may overtake one that is missing.
pub const MAX_REORDER: u64 = 1 << 17;
/// If no outgoing frame carries an acknowledgement, one is sent after this many frames.
const ACK_EVERY: u64 = 1024;

#[derive(Default)]
pub struct Arrivals {
    /// Every frame below this number has arrived.
    expected: u64,
    /// The frames that have arrived out of order.
    ahead: BTreeSet<u64>,
    acked: u64,
    /// Totals of credit: used by arriving frames, freed here, and returned to the peer.
    charged: u64,
    freed: u64,
    refunded: u64,
    /// Requests to send that have not been answered.
    requests_to_send: u32,
}

impl Arrivals {
    /// Whether the frame has not arrived before.
    #[inline]
    pub fn is_new(&self, header: &Header) -> bool {
        let number = widen(header.number, self.expected);
        number == self.expected || (number > self.expected && !self.ahead.contains(&number))
    }

    /// Counts a new frame as received.
    #[inline]
    pub fn accept(&mut self, header: &Header) -> Result<(), &'static str> {
        let number = widen(header.number, self.expected);
        if number == self.expected {
            self.expected += 1;
            while !self.ahead.is_empty() && self.ahead.remove(&self.expected) {
                self.expected += 1;
            }
        } else if number - self.expected < MAX_REORDER {
            self.ahead.insert(number);
        } else {
            return Err("a frame number far ahead of the others");
        }
        Ok(())
    }

    /// Whether a frame has overtaken one that is still missing.
    #[inline]
    pub fn has_gaps(&self) -> bool {
        !self.ahead.is_empty()
    }

    /// How many frames have arrived without a gap.
    pub fn count(&self) -> u64 {
        self.expected
    }

    #[inline]
    pub fn charge(&mut self, cost: u64, window: u64) -> Result<(), &'static str> {
        self.charged += cost;
        if self.charged - self.freed > window {
            Err("more data than it has credit for")
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn free(&mut self, cost: u64) {
        self.freed += cost;
    }

    pub fn count_request_to_send(&mut self) -> Result<(), &'static str> {
        self.requests_to_send += 1;
        if self.requests_to_send > MAX_REQUESTS_TO_SEND {
            Err("more requests to send than the quota")
        } else {
            Ok(())
        }
    }

    pub fn settle_request_to_send(&mut self) {
        self.requests_to_send -= 1;
    }

    /// Whether the peer needs an acknowledgement or credit now, even if that takes a frame of its own.
    #[inline]
    pub fn needs_ack(&self, window: u64) -> bool {
        self.freed - self.refunded > window / 4 || self.expected - self.acked >= ACK_EVERY
    }

    pub fn has_unreported(&self) -> bool {
        self.acked < self.expected || self.refunded < self.freed
    }

    /// Whether this frame is the next in order, and no later one has come.
    #[inline]
    pub fn is_next(&self, header: &Header) -> bool {
        header.number == self.expected as u32 && self.ahead.is_empty()
    }

    /// Counts that next frame as received, and its credit as used and freed.
    #[inline]
    pub fn pass(&mut self, cost: u64) {
        self.expected += 1;
        self.charged += cost;
        self.freed += cost;
    }

    /// The `ack` and `credit` fields of a frame that is sent now.
    #[inline]
    pub fn ack_fields(&self) -> (u32, u32) {
        (self.expected as u32, self.freed as u32)
    }

    /// Notes that a frame with those fields has been sent.
    #[inline]
    pub fn mark_reported(&mut self) {
        self.acked = self.expected;
        self.refunded = self.freed;
    }

    /// Writes the acknowledgement and the returned credit into an outgoing header.
    #[inline]
    pub fn write_ack(&mut self, header: &mut Header) {
        (header.ack, header.credit) = self.ack_fields();
        self.mark_reported();
    }
}
