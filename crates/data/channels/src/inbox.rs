//! What has come from one peer, and what it is owed in return.

use crate::limits::MAX_REQUESTS_TO_SEND;
use allrail_wire::{Header, widen};
use std::collections::BTreeSet;

/// How far a frame may overtake one that is missing.
pub const MAX_REORDER: u64 = 1 << 17;
/// With no traffic to ride on, this many frames are acknowledged together.
const ACK_EVERY: u64 = 1024;

#[derive(Default)]
pub struct Inbox {
    /// Every frame below this number has come.
    expected: u64,
    /// Later frames that have come too.
    ahead: BTreeSet<u64>,
    acked: u64,
    /// Credit: taken by frames that came, freed since, and reported as free.
    charged: u64,
    freed: u64,
    refunded: u64,
    /// Requests to send that have not been answered.
    requests_to_send: u32,
}

impl Inbox {
    /// Whether the frame has not come before.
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

    /// How many frames have come in an unbroken row.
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

    /// Whether the peer needs news now, even if that takes a frame of its own.
    #[inline]
    pub fn owes_ack(&self, window: u64) -> bool {
        self.freed - self.refunded > window / 4 || self.expected - self.acked >= ACK_EVERY
    }

    pub fn has_news(&self) -> bool {
        self.acked < self.expected || self.refunded < self.freed
    }

    /// Puts the news into an outgoing header.
    #[inline]
    pub fn stamp(&mut self, header: &mut Header) {
        self.acked = self.expected;
        self.refunded = self.freed;
        header.ack = self.acked as u32;
        header.credit = self.refunded as u32;
    }
}
