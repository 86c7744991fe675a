//! The state of one call.

use crate::EngineConfig;
use crate::group::{Group, GroupIndex};
use crate::request::Message;
use crate::timing::Timing;
use allrail_channels::{ChannelId, cost};
use allrail_executor::{Executor, Memory, Plan};
use allrail_schedule::{Pattern, ScheduleSpec, Space};
use allrail_types::{Algorithm, Call, Error, GroupId, Member, Operation, Rank};
use allrail_wire::Header;
use std::time::Duration;

pub use allrail_channels::CallId;

/// The most segments of one call that ever run at once.
pub(crate) const MAX_LANES: usize = 128;

/// A call up to this size keeps copies for replay, so that it need not wait for acknowledgements. A
/// larger call is sent zero-copy.
const COPY_UP_TO_BYTES: usize = 256 << 10;

/// Which part of a call a frame belongs to: the call's data, or one of the two all-gathers of its vote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Main,
    Descriptions,
    Details,
}

impl Stage {
    #[inline]
    pub fn flags(self) -> u8 {
        (self as u8) << Header::STAGE_SHIFT
    }

    #[inline]
    pub fn of(header: &Header) -> Self {
        [Self::Main, Self::Descriptions, Self::Details, Self::Details]
            [usize::from(header.flags >> Header::STAGE_SHIFT & 3)]
    }
}

pub struct Vote {
    /// The output of this stage's all-gather.
    pub gathered: Vec<u64>,
    /// What this rank contributes to the next stage. Empty if there is no such stage.
    pub details: Vec<u64>,
    /// The plan and memory of the call itself, which runs after the vote.
    pub main: Option<(Plan, Memory)>,
}

/// The state of a send or a receive.
#[derive(Clone, Copy)]
pub struct MessageState {
    pub options: Message,
    /// The message's channel. `None` while a receive has no message.
    pub channel: Option<ChannelId>,
    /// The message's number on that channel. Its pieces and its receipt carry this as their digest.
    pub number: u64,
    /// Whether a send waits to hear that its peer holds the message.
    pub awaits_receipt: bool,
    /// How many of a receive's segments had started at the last [`watch`](crate::Engine::watch).
    pub watched_segments: usize,
    /// Whether a receive has warned of a message that is pinned differently.
    pub warned: bool,
}

impl MessageState {
    pub fn new(options: Message, channel: Option<ChannelId>, awaits_receipt: bool) -> Self {
        Self { options, channel, number: 0, awaits_receipt, watched_segments: 0, warned: false }
    }
}

/// A submitted call. These are reused in place, since moving one costs as much as the rest of a small
/// call.
pub struct RunningCall<T> {
    pub description: Call,
    pub executor: Executor,
    pub timeout: Option<Duration>,
    /// `None` for the engine's own receives, which move unmatched messages into the inbox.
    pub ticket: Option<T>,
    pub index: GroupIndex,
    pub group: GroupId,
    pub epoch: u32,
    pub sequence: u64,
    pub rank: Rank,
    /// Whether the plan follows from the description alone, so that an equal call can reuse it.
    pub plan_is_reusable: bool,
    pub stage: Stage,
    /// Set during a vote. The executor then runs the vote's plan, and this holds the call's own.
    pub vote: Option<Box<Vote>>,
    /// `None` for a collective.
    pub message: Option<MessageState>,
    /// How many outgoing frames and incoming payloads refer to the call's memory.
    pub buffer_refs: u32,
    /// Set when the call is withdrawn. It then only waits for `buffer_refs` to reach zero.
    pub error: Option<Error>,
    /// How long [`watch`](crate::Engine::watch) has seen the call running.
    pub age: Option<Duration>,
    pub timing: Timing,
}

impl<T> RunningCall<T> {
    /// How many segments to run at once, if the round trip is `distance` times a LAN's.
    #[inline]
    pub fn lanes_at(&self, distance: usize, config: &EngineConfig) -> usize {
        let Plan { schedule, layout, algorithm, .. } = &self.executor.plan;
        if layout.segments() == 1 {
            return 1;
        }
        let piece_bytes = layout.compressed_block_bytes();
        // Shorter pieces need more lanes to fill the same link.
        let ratio = layout.block_bytes().div_ceil(piece_bytes);
        let mut most = (config.lanes * config.speed * distance * ratio).min(MAX_LANES);
        let is_all_reduce = Pattern::from(self.description.operation) == Pattern::AllReduce;
        if *algorithm == Algorithm::Pairwise && is_all_reduce {
            // Once the credit is spent, a result needs a request to send. That queues behind all the
            // inputs, so the link falls idle. Each lane therefore keeps credit for three pieces: an
            // input, its result, and the previous result.
            let affordable = (config.limits.window_bytes / (3 * cost(piece_bytes))) as usize;
            // With less credit, pieces go by rendezvous from the start, and the extra round trip needs
            // all the lanes.
            if affordable >= config.lanes {
                most = most.min(affordable);
            }
        }
        ScheduleSpec::lanes(schedule, layout, most)
    }

    /// The digest of frames to (`Input`) or from (`Output`) `peer`. An uneven all-to-all adds the size
    /// of the block between the two ranks, since only they know it.
    #[inline]
    pub fn digest(&self, side: Space, peer: Rank) -> u64 {
        if let Some(state) = &self.message {
            return state.number;
        }
        let pairwise = self.description.operation == Operation::AllToAllUneven;
        let bytes =
            if pairwise { self.executor.plan.layout.uneven_bytes(side, peer) } else { None };
        self.executor.plan.digest.wrapping_add(bytes.unwrap_or(0) as u64)
    }

    /// The header fields that identify piece `slot` of the segment in `lane`, to or from `peer`.
    #[inline]
    pub fn header(&self, lane: u32, peer: Rank, slot: u16) -> Header {
        let (wait, blame) = self.timing.wait_report();
        Header {
            blame,
            group: if self.message.is_some() { Header::MESSAGES } else { self.group.0 },
            sequence: self.sequence as u32,
            segment: self.executor.segment(lane),
            flags: self.stage.flags() | wait,
            slot,
            digest: self.digest(Space::Input, peer),
            ..Header::default()
        }
    }

    /// The members that a running collective needs something from next, with repeats.
    pub fn awaited(&self, group: &Group) -> impl Iterator<Item = Member> {
        self.executor.awaited_ranks().map(|rank| group.members[rank as usize])
    }

    #[inline]
    pub fn copies_for_replay(&self) -> bool {
        self.executor.memory.bytes() <= COPY_UP_TO_BYTES
    }
}
