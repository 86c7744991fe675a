//! The state of one call.

use crate::Rules;
use crate::group::GroupIndex;
use crate::message::MessageState;
use crate::plan::Plan;
use crate::request::Memory;
use crate::timing::Timing;
use crate::vote::{Stage, Vote};
use allrail_channels::{Buffer, Lender, cost};
use allrail_rail::Span;
use allrail_schedule::{Pattern, Recipe, Region, Space};
use allrail_types::{Algorithm, Call, DType, Error, GroupId, Operation, Rank};
use allrail_wire::Header;
use std::time::Duration;

pub use allrail_channels::CallId;

/// The most segments of one call that ever run at once.
pub(crate) const MAX_LANES: usize = 128;

/// A call up to this size keeps copies for replay, so that it need not wait for
/// acknowledgements. A larger one saves the copying.
const COPY_UP_TO_BYTES: usize = 256 << 10;

/// One step of one running segment.
#[derive(Clone, Copy, Debug)]
pub struct StepRef {
    pub call: CallId,
    pub lane: u32,
    pub step: u32,
}

impl From<StepRef> for Lender {
    #[inline]
    fn from(at: StepRef) -> Self {
        Self { call: at.call, part: [at.lane, at.step] }
    }
}

impl From<Lender> for StepRef {
    #[inline]
    fn from(Lender { call, part: [lane, step] }: Lender) -> Self {
        Self { call, lane, step }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// Waits for other steps, or only for this member's own side.
    Local,
    /// A receive that waits for its piece, or for the request to send it.
    Posted,
    /// A receive that has told its sender to go ahead.
    Cleared,
    /// A receive whose destination a rail is writing to.
    Landing,
    /// A send that waits to be told to go ahead.
    AwaitingClearance,
}

#[derive(Clone, Copy)]
pub struct StepState {
    pub waits: u32,
    pub phase: Phase,
}

/// Runs one segment after another.
#[derive(Clone, Copy)]
pub struct Lane {
    pub segment: u32,
    pub steps_left: u32,
}

/// A call that the engine has taken. These are reused in place, since moving one costs as much as the
/// rest of a small call.
pub struct RunningCall<T> {
    pub description: Call,
    pub memory: Memory,
    pub timeout: Option<Duration>,
    /// `None` for the engine's own calls, which take in messages that nobody has asked for yet.
    pub ticket: Option<T>,
    pub index: GroupIndex,
    pub group: GroupId,
    pub epoch: u32,
    pub sequence: u64,
    pub rank: Rank,
    pub ranks: u32,
    pub plan: Plan,
    /// Whether the plan is what any equal call would get.
    pub plan_is_plain: bool,
    pub stage: Stage,
    /// While it votes, this has its own plan and memory.
    pub vote: Option<Box<Vote>>,
    pub transit: Option<MessageState>,
    /// Empty until it runs.
    pub lanes: Vec<Lane>,
    pub busy_lanes: u32,
    pub next_segment: usize,
    /// Lane after lane.
    pub steps: Vec<StepState>,
    pub scratch: Option<Buffer>,
    /// How many frames and landings refer to its memory.
    pub loans: u32,
    /// Set when it is withdrawn. It then only waits for its loans.
    pub error: Option<Error>,
    /// How long it has been watched running.
    pub age: Option<Duration>,
    pub timing: Timing,
}

impl<T> RunningCall<T> {
    #[inline]
    pub fn state(&mut self, at: StepRef) -> &mut StepState {
        &mut self.steps[at.lane as usize * self.plan.schedule.steps.len() + at.step as usize]
    }

    #[inline]
    pub fn scratch_bytes_per_lane(&self) -> usize {
        self.plan.schedule.room_blocks() * self.plan.layout.block_bytes()
    }

    /// How many segments to run at once, if the round trip is `distance` times a LAN's.
    #[inline]
    pub fn lanes_at(&self, distance: usize, rules: &Rules) -> usize {
        let Plan { schedule, layout, algorithm, .. } = &self.plan;
        let mut most = (rules.lanes * distance).min(MAX_LANES);
        let is_all_reduce = Pattern::from(self.description.operation) == Pattern::AllReduce;
        if *algorithm == Algorithm::Pairwise && is_all_reduce {
            // A result that finds the credit spent must be asked for, and the request queues behind
            // all the inputs, so the link falls idle. A lane holds the credit for an input, for
            // its result, and for the result before.
            let affordable =
                (rules.limits.window_bytes / (3 * cost(layout.block_bytes()))) as usize;
            // With less credit than that, pieces are asked for from the start, and the extra round
            // trip needs all the lanes.
            if affordable >= rules.lanes {
                most = most.min(affordable);
            }
        }
        Recipe::lanes(schedule, layout, most)
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.memory.output.len().max(self.memory.input.map_or(0, Span::len))
    }

    /// The memory that `region` stands for in `lane`.
    #[inline]
    pub fn span(&self, lane: u32, region: Region) -> Span {
        let range = self.plan.layout.locate(region, self.lanes[lane as usize].segment);
        match (region.space, self.memory.input, &self.scratch) {
            (Space::Input, Some(input), _) => input.slice(range),
            (Space::Scratch | Space::Wide, _, Some(scratch)) => {
                let before = if region.is_wide() { self.plan.schedule.scratch_blocks } else { 0 };
                let base = lane as usize * self.scratch_bytes_per_lane()
                    + before as usize * self.plan.layout.block_bytes();
                scratch.span().slice(base + range.start..base + range.end)
            }
            _ => self.memory.output.slice(range),
        }
    }

    /// The digest of frames to (`Input`) or from (`Output`) `peer`. In an uneven all-to-all only
    /// those two know the size of their block, so it is added.
    #[inline]
    pub fn digest(&self, side: Space, peer: Rank) -> u64 {
        if let Some(transit) = &self.transit {
            return transit.number;
        }
        let pairwise = self.description.operation == Operation::AllToAllUneven;
        let bytes = if pairwise { self.plan.layout.uneven_bytes(side, peer) } else { None };
        self.plan.digest.wrapping_add(bytes.unwrap_or(0) as u64)
    }

    /// The header fields that name message `slot` of `lane`, to or from `peer`.
    #[inline]
    pub fn header(&self, lane: u32, peer: Rank, slot: u16) -> Header {
        let (wait, blame) = self.timing.excuse();
        Header {
            blame,
            group: if self.transit.is_some() { Header::MESSAGES } else { self.group.0 },
            sequence: self.sequence as u32,
            segment: self.lanes[lane as usize].segment,
            flags: self.stage.flags() | wait,
            slot,
            digest: self.digest(Space::Input, peer),
            ..Header::default()
        }
    }

    /// A peer may send any byte for a `bool`, but only 0 and 1 are valid in the caller's memory.
    #[inline]
    pub fn moves_bools(&self) -> bool {
        self.description.dtype == DType::Bool && self.stage == Stage::Main
    }

    #[inline]
    pub fn copies_for_replay(&self) -> bool {
        self.bytes() <= COPY_UP_TO_BYTES
    }
}
