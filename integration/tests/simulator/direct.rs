//! Direct links over the simulated connections, which make a call stop wherever the seed decides.

use crate::connection::{Connection, Frame};
use allrail_engine::{DirectRails, Patience};
use allrail_rail::{DirectLink, LinkId, Offered, Peeked};
use allrail_wire::Header;
use fastrand::Rng;
use std::time::Duration;

/// One member's links, for one call.
pub struct DirectLinks<'a> {
    pub connections: &'a mut [Connection],
    pub member: usize,
    pub rng: &'a mut Rng,
    /// How many more frames may be sent or read before the links refuse.
    pub allowance: u32,
    /// The connection and the side of the link in use.
    pub current: (usize, usize),
}

impl DirectRails for DirectLinks<'_> {
    fn link(&mut self, _: usize, link: LinkId) -> Option<&mut dyn DirectLink> {
        self.current = Connection::find(self.connections, self.member, link)?;
        Some(self)
    }
}

impl DirectLink for DirectLinks<'_> {
    fn offer(&mut self, header: &Header, payload: &[u8]) -> Offered {
        let (connection, side) = self.current;
        let ends = &mut self.connections[connection].ends;
        if self.allowance == 0 || !ends[side].posted.is_empty() {
            return Offered::Refused;
        }
        if self.rng.u32(..20) == 0 {
            return Offered::Full;
        }
        self.allowance -= 1;
        ends[1 - side].in_flight.push_back(Frame {
            header: *header,
            payload: payload.to_vec(),
            room: None,
            unsent: 0,
            due: Duration::ZERO,
            is_acknowledged: true,
        });
        Offered::Sent
    }

    fn wake_peer(&mut self) {}

    fn peek(&mut self) -> Peeked<'_> {
        let (connection, side) = self.current;
        let end = &self.connections[connection].ends[side];
        match end.in_flight.front() {
            _ if self.allowance == 0 || end.landing.is_some() => Peeked::Other,
            Some(frame) if frame.room.is_some() => Peeked::Other,
            Some(frame) => Peeked::Frame(&frame.header, &frame.payload),
            None => Peeked::Nothing,
        }
    }

    fn pop(&mut self) {
        let (connection, side) = self.current;
        self.connections[connection].ends[side].in_flight.pop_front();
        self.allowance -= 1;
    }
}

/// Allows this many pauses. No peer runs during them, so only a full link can change.
pub struct Pauses(pub u32);

impl Patience for Pauses {
    fn pause(&mut self) -> bool {
        self.0.checked_sub(1).map(|left| self.0 = left).is_some()
    }
}
