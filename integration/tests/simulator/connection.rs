//! A simulated connection: its two ends, and the frames in flight between them.

use allrail_rail::{Health, LinkId, Span, Transfer};
use allrail_wire::Header;
use std::collections::VecDeque;
use std::time::Duration;

/// What TCP needs for two retransmissions on a LAN.
const MIN_RECOVERY_TIME: Duration = Duration::from_millis(600);

pub struct Frame {
    pub header: Header,
    pub payload: Vec<u8>,
    /// The destination that the receiver has claimed for the payload.
    pub room: Option<Span>,
    /// How many bytes have yet to leave the sender, and when the last byte arrives.
    pub unsent: u32,
    pub due: Duration,
    /// Whether the receiver's kernel has the whole frame.
    pub is_acknowledged: bool,
}

/// One end of a connection.
#[derive(Default)]
pub struct End {
    pub member: usize,
    /// `None` once this end is fenced.
    pub link: Option<LinkId>,
    /// The posted transfers. Their memory is read as they leave, as late as a real rail might.
    pub posted: VecDeque<Transfer>,
    /// The frames on their way to this end. They may still arrive after the other end is fenced.
    pub in_flight: VecDeque<Frame>,
    /// Whether it claims destinations for several frames ahead, as RDMA does, or for one at a time.
    pub claims: bool,
    pub landing: Option<(Header, Vec<u8>, Span)>,
    /// The arrival time and the delay of each packet that is on its way to this end.
    packets: VecDeque<(Duration, Duration)>,
    /// How many packets its kernel has acknowledged, when it last did, and that packet's delay.
    acknowledged: u64,
    acknowledged_at: Duration,
    delay: Duration,
}

impl End {
    pub fn new(member: usize, link: LinkId, claims: bool) -> Self {
        Self { member, link: Some(link), claims, ..Self::default() }
    }

    pub fn close(&mut self) -> Option<LinkId> {
        self.posted.clear();
        self.landing = None;
        self.link.take()
    }

    pub fn has_unsent(&self) -> bool {
        self.in_flight.iter().any(|frame| frame.unsent > 0)
    }

    /// Lets up to `bytes` leave for this end, to arrive after `delay`.
    pub fn send(&mut self, mut bytes: u32, now: Duration, delay: Duration) {
        let due = self.packets.back().map_or(now, |packet| packet.0).max(now + delay);
        self.packets.push_back((due, delay));
        for frame in self.in_flight.iter_mut().filter(|frame| frame.unsent > 0) {
            let part = bytes.min(frame.unsent);
            frame.unsent -= part;
            frame.due = due;
            bytes -= part;
        }
    }

    /// Has this end's kernel acknowledge what has arrived, even if its process is frozen.
    pub fn acknowledge(&mut self, now: Duration) {
        while let Some((_, delay)) = self.packets.pop_front_if(|packet| packet.0 <= now) {
            self.acknowledged += 1;
            self.acknowledged_at = now;
            self.delay = delay;
        }
        for frame in &mut self.in_flight {
            frame.is_acknowledged |= frame.unsent == 0 && frame.due <= now;
        }
    }
}

pub struct Connection {
    pub ends: [End; 2],
    /// Nothing passes before this time.
    pub silent_until: Duration,
}

impl Connection {
    /// The connection, and the side of it, that is this link of `member`.
    pub fn find(all: &[Self], member: usize, link: LinkId) -> Option<(usize, usize)> {
        let side = |connection: &Self| {
            connection.ends.iter().position(|end| (end.member, end.link) == (member, Some(link)))
        };
        all.iter().enumerate().find_map(|(index, connection)| Some((index, side(connection)?)))
    }

    /// What the kernel at `side` knows, as `TCP_INFO` would report it.
    pub fn health(&self, side: usize, now: Duration) -> Health {
        let near = &self.ends[side];
        let far = &self.ends[1 - side];
        Health {
            acknowledged: far.acknowledged,
            since_acknowledgement: now - far.acknowledged_at,
            is_waiting: !near.posted.is_empty()
                || far.in_flight.iter().any(|frame| !frame.is_acknowledged),
            round_trip: Duration::ZERO,
            recovery_time: MIN_RECOVERY_TIME + 4 * far.delay,
        }
    }
}
