//! One of a channel's links.

use crate::ChannelId;
use crate::Landing;
use crate::gauge::Gauge;
use crate::limits::{LINK_WINDOW_BYTES, RELAY_WINDOW_BYTES};
use crate::watchdog::Watchdog;
use allrail_rail::LinkId;
use std::collections::VecDeque;
use std::time::Duration;

/// A striped link's rail is given only this much sending time's worth of frames. Frames that a rail
/// has cannot move to another link that becomes free sooner.
const UNSENT_TIME: Duration = Duration::from_millis(2);
const LEAST_UNSENT_BYTES: u64 = 128 << 10;

/// A link's rail, path and other fixed properties.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Way {
    /// The number of its rail.
    pub rail: usize,
    /// Which of its channel's paths the link takes. A newer link on that path replaces it.
    pub path: u16,
    /// A channel uses only the links of its lowest tier that has any.
    pub tier: u8,
    /// Higher for each later link of its channel.
    pub generation: u64,
    /// Whether a sent frame arrives unless the peer dies.
    pub lossless: bool,
    /// The first relay, if the link is relayed.
    pub relay: Option<u32>,
}

/// Whether a link can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    /// The peer has not answered on the link yet, and may still abandon it.
    Opening,
    /// The link can carry frames.
    Working,
    /// The link has shown no sign of life for too long. It keeps its frames until another link takes over.
    Silent,
}

/// The acknowledgement that must be sent on one link. Each variant includes those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    #[default]
    Nothing,
    /// The `ack` and `credit` fields, which any frame can carry.
    News,
    /// An acknowledgement frame.
    Ack,
    /// An acknowledgement frame that asks the peer to answer.
    Question,
}

pub struct Link {
    pub id: LinkId,
    pub channel: ChannelId,
    pub way: Way,
    /// Whether the peer has answered on this link. It carries no data before that.
    pub proven: bool,
    /// The payloads that the rail is still receiving, oldest first.
    pub landings: VecDeque<Landing>,
    /// How many frames other than acknowledgements have arrived. Wraps.
    pub seen: u32,
    pub due: Due,
    /// Whether the rail has an acknowledgement. It gets one at a time, so none pile up behind a
    /// full socket.
    pub ack_in_rail: bool,
    pub wants_filler: bool,
    pub gauge: Gauge,
    /// The payload bytes that its rail has yet to finish with.
    pub unsent: u64,
    pub watchdog: Watchdog,
    /// When the sender may next be told that a long frame is still coming in.
    pub report_at: Duration,
}

impl Link {
    pub fn new(id: LinkId, channel: ChannelId, way: Way) -> Self {
        Self {
            id,
            channel,
            way,
            proven: false,
            landings: VecDeque::new(),
            seen: 0,
            due: Due::Nothing,
            ack_in_rail: false,
            wants_filler: false,
            gauge: Gauge::default(),
            unsent: 0,
            watchdog: Watchdog::default(),
            report_at: Duration::ZERO,
        }
    }

    pub fn state(&self) -> LinkState {
        match (self.watchdog.is_silent, self.proven) {
            (true, _) => LinkState::Silent,
            (false, true) => LinkState::Working,
            (false, false) => LinkState::Opening,
        }
    }

    /// The most bytes in flight, if the link is striped or relayed.
    #[inline]
    pub fn window(&self) -> u64 {
        let most = if self.way.relay.is_some() { RELAY_WINDOW_BYTES } else { LINK_WINDOW_BYTES };
        self.gauge.window().min(most)
    }

    /// Whether the link could go idle unless it gets another frame.
    pub fn wants_frames(&self) -> bool {
        self.unsent < LEAST_UNSENT_BYTES.max(self.gauge.bytes_in(UNSENT_TIME))
    }

    #[inline]
    pub fn owe(&mut self, due: Due) {
        self.due = self.due.max(due);
    }

    /// The index of frame number `frame` in `landings`, if it goes straight into a call's buffer.
    #[inline]
    pub fn landing_of(&self, frame: u32) -> Option<usize> {
        let is_it =
            |landing: &_| matches!(landing, Landing::Direct { number, .. } if *number == frame);
        self.landings.iter().position(is_it)
    }
}

/// Makes link ids. Each contains the link's index in its table, and none is used twice.
#[derive(Default)]
pub struct Ids(u64);

impl Ids {
    const PLACE_BITS: u32 = 24;

    pub fn next(&mut self, place: usize) -> LinkId {
        self.0 += 1;
        LinkId(self.0 << Self::PLACE_BITS | place as u64)
    }

    #[inline]
    pub fn place(id: LinkId) -> usize {
        (id.0 & ((1 << Self::PLACE_BITS) - 1)) as usize
    }
}
