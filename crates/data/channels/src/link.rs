//! One of a channel's links.

use crate::estimator::RateEstimator;
use crate::ids::{BufferOwner, ChannelId};
use crate::limits::{LINK_WINDOW_BYTES, RELAY_WINDOW_BYTES};
use crate::pool::Buffer;
use crate::watchdog::Watchdog;
use allrail_rail::LinkId;
use allrail_wire::Header;
use std::collections::VecDeque;
use std::time::Duration;

/// A striped link's rail is given only this much sending time's worth of frames. Frames that a rail
/// has cannot move to another link that becomes free sooner.
const UNSENT_TIME: Duration = Duration::from_millis(2);
const LEAST_UNSENT_BYTES: u64 = 128 << 10;

/// A link's rail, path and other fixed properties.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkInfo {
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
pub enum AckDue {
    #[default]
    Nothing,
    /// The `ack` and `credit` fields, which any frame can carry.
    Piggyback,
    /// An acknowledgement frame.
    Standalone,
    /// An acknowledgement frame that asks the peer to answer.
    Ping,
}

/// Where a rail is writing a payload that has not fully arrived.
pub enum IncomingPayload {
    /// Straight into a call's buffer.
    Direct {
        /// The call that owns the buffer.
        owner: BufferOwner,
        /// The frame's number.
        number: u32,
        /// A replayed copy of the frame that came on another link. It waits until this link is fenced.
        parked: Option<(Header, Buffer)>,
    },
    /// Into a buffer from the pool.
    Buffer(Buffer),
}

pub struct Link {
    pub id: LinkId,
    pub channel: ChannelId,
    pub info: LinkInfo,
    /// Whether the peer has answered on this link. It carries no data before that.
    pub confirmed: bool,
    /// The payloads that the rail is still receiving, oldest first.
    pub incoming_payloads: VecDeque<IncomingPayload>,
    /// How many frames other than acknowledgements have arrived. Wraps.
    pub seen: u32,
    pub ack_due: AckDue,
    /// Whether the rail has an acknowledgement. It gets one at a time, so none pile up behind a
    /// full socket.
    pub ack_in_rail: bool,
    pub wants_filler: bool,
    pub estimator: RateEstimator,
    /// The payload bytes that its rail has yet to finish with.
    pub unsent: u64,
    pub watchdog: Watchdog,
    /// When the sender may next be told that a long frame is still coming in.
    pub report_at: Duration,
}

impl Link {
    pub fn new(id: LinkId, channel: ChannelId, info: LinkInfo) -> Self {
        Self {
            id,
            channel,
            info,
            confirmed: false,
            incoming_payloads: VecDeque::new(),
            seen: 0,
            ack_due: AckDue::Nothing,
            ack_in_rail: false,
            wants_filler: false,
            estimator: RateEstimator::default(),
            unsent: 0,
            watchdog: Watchdog::default(),
            report_at: Duration::ZERO,
        }
    }

    pub fn state(&self) -> LinkState {
        match (self.watchdog.is_silent, self.confirmed) {
            (true, _) => LinkState::Silent,
            (false, true) => LinkState::Working,
            (false, false) => LinkState::Opening,
        }
    }

    /// The most bytes in flight, if the link is striped or relayed.
    #[inline]
    pub fn window(&self) -> u64 {
        let most = if self.info.relay.is_some() { RELAY_WINDOW_BYTES } else { LINK_WINDOW_BYTES };
        self.estimator.window().min(most)
    }

    /// Whether the link could go idle unless it gets another frame.
    pub fn wants_frames(&self) -> bool {
        self.unsent < LEAST_UNSENT_BYTES.max(self.estimator.bytes_in(UNSENT_TIME))
    }

    #[inline]
    pub fn schedule_ack(&mut self, ack_due: AckDue) {
        self.ack_due = self.ack_due.max(ack_due);
    }

    /// The index of frame number `frame` in `incoming_payloads`, if it goes straight into a call's buffer.
    #[inline]
    pub fn direct_payload_index(&self, frame: u32) -> Option<usize> {
        let is_it = |incoming: &_| matches!(incoming, IncomingPayload::Direct { number, .. } if *number == frame);
        self.incoming_payloads.iter().position(is_it)
    }
}
