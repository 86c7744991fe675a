//! One of a channel's links.

use crate::ChannelId;
use crate::Landing;
use crate::gauge::Gauge;
use crate::limits::{LINK_WINDOW_BYTES, RELAY_WINDOW_BYTES};
use crate::watchdog::Watchdog;
use allrail_rail::LinkId;
use std::collections::VecDeque;
use std::time::Duration;

/// A striped link's rail gets only this much ahead. What it has cannot move to another link that
/// turns out to be free sooner.
const UNSENT_TIME: Duration = Duration::from_millis(2);
const LEAST_UNSENT_BYTES: u64 = 128 << 10;

/// How a link runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Way {
    /// The number of its rail.
    pub rail: usize,
    /// Which of its channel's paths it takes. A newer link on that path replaces it.
    pub path: u16,
    /// Only the links of the lowest tier that has any are used.
    pub tier: u8,
    /// Higher for each later link of its channel.
    pub generation: u64,
    /// Whether what is sent on it arrives unless the peer dies.
    pub lossless: bool,
    /// The member that it goes to first, if that only passes it on.
    pub relay: Option<u32>,
}

/// How a link stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    /// Its far end has yet to answer, and may still give it up.
    Opening,
    /// It can carry frames.
    Working,
    /// It has shown no sign of life for too long. It keeps its frames until another link takes over.
    Silent,
}

/// What the peer is owed on one link.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    #[default]
    Nothing,
    /// The channel's news, which any frame carries.
    News,
    /// An acknowledgement frame.
    Ack,
    /// One that asks for an answer.
    Question,
}

pub struct Link {
    pub id: LinkId,
    pub channel: ChannelId,
    pub way: Way,
    /// Whether its far end has answered. It carries no frame before that.
    pub proven: bool,
    /// Oldest first.
    pub landings: VecDeque<Landing>,
    /// How many frames other than acknowledgements have come. Wraps.
    pub seen: u32,
    pub due: Due,
    /// One at a time, so that they cannot pile up behind a full socket.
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

    /// How much may be on its way, if it shares its channel's traffic or goes through relays.
    #[inline]
    pub fn window(&self) -> u64 {
        let most = if self.way.relay.is_some() { RELAY_WINDOW_BYTES } else { LINK_WINDOW_BYTES };
        self.gauge.window().min(most)
    }

    /// Whether it could run dry unless it gets another frame.
    pub fn wants_frames(&self) -> bool {
        self.unsent < LEAST_UNSENT_BYTES.max(self.gauge.bytes_in(UNSENT_TIME))
    }

    #[inline]
    pub fn owe(&mut self, due: Due) {
        self.due = self.due.max(due);
    }

    /// Where among the landings the frame with this number is, if it goes straight to its destination.
    #[inline]
    pub fn landing_of(&self, frame: u32) -> Option<usize> {
        let is_it =
            |landing: &_| matches!(landing, Landing::Direct { number, .. } if *number == frame);
        self.landings.iter().position(is_it)
    }
}

/// Makes ids that tell a link's place in its table, and that are never used twice.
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
