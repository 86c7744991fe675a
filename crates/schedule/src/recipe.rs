//! What names a group's schedules.

use crate::{Counts, Hosts, Layout, Schedule};
use allrail_types::{Algorithm, Operation, Rank};
use std::sync::Arc;

/// The most scratch space of one call, over all its lanes.
const SCRATCH_BYTES: usize = 8 << 20;

/// How data moves, whatever the counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "as in `Operation`")]
pub enum Pattern {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Send,
    Receive,
}

impl From<Operation> for Pattern {
    fn from(operation: Operation) -> Self {
        use Operation as O;
        match operation {
            O::Reduce => Self::Reduce,
            O::Broadcast | O::BroadcastTensor => Self::Broadcast,
            O::AllGather | O::AllGatherUneven => Self::AllGather,
            O::Gather | O::GatherUneven => Self::Gather,
            O::Scatter | O::ScatterUneven => Self::Scatter,
            O::ReduceScatter | O::ReduceScatterUneven => Self::ReduceScatter,
            O::AllToAll | O::AllToAllUneven => Self::AllToAll,
            O::Send => Self::Send,
            O::Receive => Self::Receive,
            // A barrier is an all-reduce of nothing: even that needs a message from every rank.
            _ => Self::AllReduce,
        }
    }
}

impl Pattern {
    /// Whether the caller's buffers have a block for each rank. If not, the algorithm cuts them.
    pub(crate) fn has_blocks(self) -> bool {
        matches!(
            self,
            Self::AllGather | Self::Gather | Self::Scatter | Self::ReduceScatter | Self::AllToAll
        )
    }
}

/// Everything that a group's schedules depend on. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// How data moves.
    pub pattern: Pattern,
    /// The algorithm within and across hosts, neither automatic nor hierarchical. Without `hosts`,
    /// both are the same.
    pub levels: [Algorithm; 2],
    /// The layout that a hierarchical algorithm follows. It has at least two hosts.
    pub hosts: Option<Arc<Hosts>>,
    /// The order of a ring that is neither hierarchical nor in rank order.
    pub ring: Option<Arc<Hosts>>,
    /// Whether a ring all-reduce spreads each result on in the direction in which it was reduced.
    pub one_way: bool,
    /// The size of the group.
    pub ranks: u32,
    /// The root, or else zero.
    pub root: Rank,
    /// Whether each block's owner gets the inputs unreduced, and reduces them in rank order.
    pub ordered: bool,
    /// Whether neighbouring blocks are neighbours in memory, and short enough to go as one message.
    pub contiguous: bool,
}

impl Recipe {
    /// One algorithm for all of `ranks`, with no root or order.
    pub fn flat(pattern: Pattern, algorithm: Algorithm, ranks: u32) -> Self {
        Self {
            pattern,
            levels: [algorithm; 2],
            hosts: None,
            ring: None,
            one_way: false,
            ranks,
            root: 0,
            ordered: false,
            contiguous: !pattern.has_blocks(),
        }
    }

    /// The algorithm that it stands for.
    pub fn algorithm(&self) -> Algorithm {
        if self.hosts.is_some() { Algorithm::Hierarchical } else { self.levels[0] }
    }

    /// The schedule of `rank`. Its messages do not depend on `in_place`, so ranks may differ in it.
    /// A message's one peer is rank 0.
    pub fn schedule(&self, rank: Rank, in_place: bool) -> Schedule {
        crate::algorithms::build(self, rank, self.is_in_place(rank, in_place))
    }

    /// Only a reduce's root has an output to be in place in.
    pub(crate) fn is_in_place(&self, rank: Rank, asked: bool) -> bool {
        asked && (self.pattern != Pattern::Reduce || rank == self.root)
    }

    /// The layout under which no message is longer than `piece_bytes`.
    pub fn layout(&self, counts: Counts<'_>, element_bytes: usize, piece_bytes: usize) -> Layout {
        let limit = (piece_bytes / self.widest_message()).min(SCRATCH_BYTES / self.most_scratch());
        match counts {
            Counts::Even(count)
                if matches!(
                    self.pattern,
                    Pattern::AllReduce | Pattern::Reduce | Pattern::Broadcast
                ) =>
            {
                Layout::split(count, element_bytes, self.blocks(), limit)
            }
            _ => Layout::blocks(counts, element_bytes, limit),
        }
    }

    /// How many segments of `layout` to run at once under `schedule`, up to `most`.
    #[inline]
    pub fn lanes(schedule: &Schedule, layout: &Layout, most: usize) -> usize {
        if layout.segments() == 1 {
            return 1;
        }
        let scratch = schedule.scratch_blocks as usize * layout.block_bytes();
        most.min(layout.segments()).min(SCRATCH_BYTES / scratch.max(1)).max(1)
    }

    /// How many ranks the algorithm across hosts joins.
    pub(crate) fn leaders(&self) -> u32 {
        self.hosts.as_ref().map_or(self.ranks, |hosts| hosts.count())
    }

    /// How many blocks a segment has.
    pub(crate) fn blocks(&self) -> u32 {
        match (self.pattern, self.levels[1]) {
            (pattern, _) if pattern.has_blocks() => self.ranks,
            (
                Pattern::AllReduce,
                Algorithm::Ring | Algorithm::RecursiveHalving | Algorithm::Pairwise,
            ) => self.leaders(),
            (Pattern::Reduce | Pattern::Broadcast, Algorithm::Pairwise) if self.hosts.is_none() => {
                self.ranks
            }
            _ => 1,
        }
    }

    /// In blocks.
    fn widest_message(&self) -> usize {
        let bisects =
            matches!(self.levels[1], Algorithm::RecursiveHalving | Algorithm::RecursiveDoubling);
        if bisects && self.contiguous { self.blocks().div_ceil(2) as usize } else { 1 }
    }

    /// At least the blocks of scratch space that any rank uses.
    pub(crate) fn most_scratch(&self) -> usize {
        let direct = self.hosts.is_none()
            && matches!(self.levels[0], Algorithm::Centralized | Algorithm::Pairwise);
        match self.pattern {
            _ if self.ordered => self.ranks as usize + 1,
            Pattern::AllReduce => self.ranks.ilog2() as usize + 2,
            Pattern::Gather | Pattern::Scatter if !direct => self.ranks as usize,
            Pattern::ReduceScatter => self.ranks as usize,
            _ => 1,
        }
    }
}
