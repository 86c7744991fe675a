//! One link's two ends, and the frames that are on their way between them.

use allrail_rail::{Health, LinkId, Span, Transfer};
use allrail_wire::Header;
use std::collections::VecDeque;
use std::time::Duration;

/// What TCP needs for two retransmissions on a LAN.
const LEAST_RECOVERY_TIME: Duration = Duration::from_millis(600);

pub struct Frame {
    pub header: Header,
    pub payload: Vec<u8>,
    /// The place that was claimed for it.
    pub room: Option<Span>,
    /// How many of its bytes have yet to leave the sender, and then when the last arrives.
    pub unsent: u32,
    pub due: Duration,
    /// Whether the receiver's kernel has it.
    pub is_acknowledged: bool,
}

/// One end of a cable.
#[derive(Default)]
pub struct End {
    pub member: usize,
    /// `None` once it is fenced.
    pub link: Option<LinkId>,
    /// Posted, and read only when it leaves, as late as a real rail might.
    pub posted: VecDeque<Transfer>,
    /// On its way to this end. It may still come after the other end is fenced.
    pub flying: VecDeque<Frame>,
    /// Whether it claims places ahead, as RDMA does, and not one at a time.
    pub claims: bool,
    pub landing: Option<(Header, Vec<u8>, Span)>,
    /// When each packet that is on its way to this end arrives, and after how long.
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
        self.flying.iter().any(|frame| frame.unsent > 0)
    }

    /// Lets up to `bytes` leave for this end, to arrive after `delay`.
    pub fn send(&mut self, mut bytes: u32, now: Duration, delay: Duration) {
        let due = self.packets.back().map_or(now, |packet| packet.0).max(now + delay);
        self.packets.push_back((due, delay));
        for frame in self.flying.iter_mut().filter(|frame| frame.unsent > 0) {
            let part = bytes.min(frame.unsent);
            frame.unsent -= part;
            frame.due = due;
            bytes -= part;
        }
    }

    /// Its kernel takes what has come, whether or not its process runs.
    pub fn acknowledge(&mut self, now: Duration) {
        while let Some((_, delay)) = self.packets.pop_front_if(|packet| packet.0 <= now) {
            self.acknowledged += 1;
            self.acknowledged_at = now;
            self.delay = delay;
        }
        for frame in &mut self.flying {
            frame.is_acknowledged |= frame.unsent == 0 && frame.due <= now;
        }
    }
}

pub struct Cable {
    pub ends: [End; 2],
    /// Nothing passes before this time.
    pub silent_until: Duration,
}

impl Cable {
    /// What the kernel at one `side` knows.
    pub fn health(&self, side: usize, now: Duration) -> Health {
        let near = &self.ends[side];
        let far = &self.ends[1 - side];
        Health {
            acknowledged: far.acknowledged,
            since_acknowledgement: now - far.acknowledged_at,
            is_waiting: !near.posted.is_empty()
                || far.flying.iter().any(|frame| !frame.is_acknowledged),
            round_trip: Duration::ZERO,
            recovery_time: LEAST_RECOVERY_TIME + 4 * far.delay,
        }
    }
}
