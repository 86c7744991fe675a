//! The parameters from which a group's schedules are built.

use crate::{Counts, Hosts, Layout, Schedule};
use allrail_types::{Algorithm, Compression, Operation, Rank};
use std::sync::Arc;

/// The most scratch space of one call, over all its lanes.
const SCRATCH_BYTES: usize = 8 << 20;

/// The same for a compressed call, which keeps in scratch space all that it has under way between hosts.
const COMPRESSED_SCRATCH_BYTES: usize = 32 << 20;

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
            // A barrier is an all-reduce of no elements, which still needs a message from every rank.
            O::AllReduce | O::Barrier => Self::AllReduce,
        }
    }
}

impl Pattern {
    /// Whether the caller's buffers have a block for each rank. If not, the algorithm cuts them.
    pub(crate) fn has_blocks(self) -> bool {
        use Pattern::*;
        match self {
            AllGather | Gather | Scatter | ReduceScatter | AllToAll => true,
            AllReduce | Reduce | Broadcast | Send | Receive => false,
        }
    }
}

/// The order in which a reduction combines its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// Whichever suits the algorithm.
    Any,
    /// Along the *balanced tree* within each host, and then across hosts. That tree combines the
    /// members at even indices with those at odd indices, and reduces each of these sets in the
    /// same way. Members are in rank order. Hosts are in the order of their lowest ranks.
    Balanced,
    /// From rank 0 up, in one step on the block's owner.
    ByRank,
}

/// Everything that a group's schedules depend on. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScheduleSpec {
    /// How data moves.
    pub pattern: Pattern,
    /// The algorithms within hosts and across hosts. Neither is `Auto` or `Hierarchical`. Without
    /// `hosts`, both are the same.
    pub levels: [Algorithm; 2],
    /// The hosts of a hierarchical algorithm. There are at least two.
    pub hosts: Option<Arc<Hosts>>,
    /// The order of a ring that is neither hierarchical nor in rank order.
    pub ring: Option<Arc<Hosts>>,
    /// Whether a ring all-reduce sends each result onward in the direction in which it was reduced.
    pub one_way: bool,
    /// The size of the group.
    pub ranks: u32,
    /// The root, or else zero.
    pub root: Rank,
    /// The order of a reduction.
    pub order: Order,
    /// Whether partial results of 16-bit floats are held and sent as `f32`. A host's total stays
    /// 16-bit, unless it is to be compressed.
    pub widens: bool,
    /// Whether neighbouring blocks are neighbours in memory, and short enough to go as one message.
    pub contiguous: bool,
    /// The compression between hosts. With one, the algorithm across hosts is pairwise.
    pub compression: Compression,
}

impl ScheduleSpec {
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
            order: Order::Any,
            widens: false,
            contiguous: !pattern.has_blocks(),
            compression: Compression::None,
        }
    }

    /// The algorithm that this spec runs.
    pub fn algorithm(&self) -> Algorithm {
        if self.hosts.is_some() { Algorithm::Hierarchical } else { self.levels[0] }
    }

    /// Whether `rank` runs in place. In a reduce only the root can, since no other rank has an output.
    pub(crate) fn is_in_place(&self, rank: Rank, asked: bool) -> bool {
        asked && (self.pattern != Pattern::Reduce || rank == self.root)
    }

    /// The layout under which no message is longer than `piece_bytes`.
    pub fn layout(&self, counts: Counts<'_>, element_bytes: usize, piece_bytes: usize) -> Layout {
        let mut limit =
            (piece_bytes / self.widest_message()).min(SCRATCH_BYTES / self.most_scratch());
        if self.is_compressed() {
            // Credit is spent in powers of two, which a piece's scales must not take it just beyond.
            let chunk = Compression::CHUNK * element_bytes;
            limit = (limit / chunk * 15 / 16).max(1) * chunk;
        }
        let mut layout = match counts {
            Counts::Even(count)
                if !self.pattern.has_blocks()
                    && !matches!(self.pattern, Pattern::Send | Pattern::Receive) =>
            {
                Layout::split(count, element_bytes, self.blocks(), limit)
            }
            _ => Layout::blocks(counts, element_bytes, limit),
        };
        layout.compression = self.compression;
        layout
    }

    pub(crate) fn is_compressed(&self) -> bool {
        self.compression != Compression::None
    }

    /// How many segments of `layout` to run at once under `schedule`, up to `most`.
    #[inline]
    pub fn lanes(schedule: &Schedule, layout: &Layout, most: usize) -> usize {
        let room = match layout.compression {
            Compression::None => SCRATCH_BYTES,
            _ => COMPRESSED_SCRATCH_BYTES,
        };
        most.min(layout.segments()).min(room / schedule.scratch_bytes(layout).max(1)).max(1)
    }

    /// How many ranks the algorithm across hosts joins.
    pub(crate) fn leaders(&self) -> u32 {
        self.hosts.as_ref().map_or(self.ranks, |hosts| hosts.count())
    }

    /// The host of `rank`. In a flat algorithm, every rank counts as a host.
    pub(crate) fn host(&self, rank: Rank) -> u32 {
        self.hosts.as_ref().map_or(rank, |hosts| hosts.locations[rank as usize].0)
    }

    /// The rank that completes each block of a pairwise all-reduce or reduce.
    pub(crate) fn owners(&self) -> Vec<Rank> {
        let mut owners: Vec<_> = match &self.hosts {
            Some(hosts) if self.levels[0] != Algorithm::Pairwise => {
                hosts.ranks.iter().map(|ranks| ranks[0]).collect()
            }
            _ => (0..self.ranks).collect(),
        };
        if self.pattern == Pattern::Reduce {
            // The results fill the link to the root's host, so no block is completed there. With
            // two hosts, one must send all its data anyway. Completing the blocks on the root's
            // host makes that the only traffic.
            let at_root = self.leaders() <= 2;
            owners.retain(|&owner| (self.host(owner) == self.host(self.root)) == at_root);
        }
        owners
    }

    /// How many blocks a segment has.
    pub(crate) fn blocks(&self) -> u32 {
        match (self.pattern, self.levels[1]) {
            (pattern, _) if pattern.has_blocks() => self.ranks,
            (Pattern::AllReduce, Algorithm::Ring | Algorithm::RecursiveHalving) => self.leaders(),
            (Pattern::AllReduce | Pattern::Reduce, Algorithm::Pairwise) => {
                self.owners().len() as u32
            }
            (Pattern::Broadcast, Algorithm::Pairwise) if self.hosts.is_none() => self.ranks,
            _ => 1,
        }
    }

    /// The length of the longest message, in ordinary blocks.
    pub(crate) fn widest_message(&self) -> usize {
        // The centre of a centralized reduce-scatter leaves the last step to each block's owner.
        let sends_partials = match self.pattern {
            Pattern::ReduceScatter => self.levels != [Algorithm::Pairwise; 2],
            _ => !self.levels.into_iter().all(is_star),
        };
        let width = 1 + usize::from(self.widens && sends_partials);
        let blocks = match self.levels[1] {
            _ if !self.contiguous => 1,
            _ if self.pattern.has_blocks() && self.hosts.is_some() => self.ranks,
            Algorithm::RecursiveHalving | Algorithm::RecursiveDoubling => {
                self.blocks().next_power_of_two().div_ceil(2)
            }
            _ => 1,
        };
        width * blocks as usize
    }

    /// An upper bound on any rank's scratch and wide blocks, in ordinary blocks. A compressed block
    /// counts as a whole one.
    pub(crate) fn most_scratch(&self) -> usize {
        if self.is_compressed() {
            return self.most_compressed_scratch();
        }
        let ranks = self.ranks as usize;
        let blocks = self.blocks() as usize;
        let rounds = ranks.ilog2() as usize + 2;
        let hosts = self.leaders() as usize;
        let is_flat_star = self.hosts.is_none() && is_star(self.levels[0]);
        // In balanced order, the centre of a star holds half of its operands until the others
        // arrive. It holds all of them if they are 16-bit floats.
        let waiting = match &self.hosts {
            _ if self.order != Order::Balanced => 0,
            Some(layout) if is_star(self.levels[0]) => hosts * (layout.widest() as usize + 1),
            _ if is_star(self.levels[1]) => hosts >> u8::from(!self.widens),
            _ => 0,
        };
        let partials = match self.pattern {
            _ if self.order == Order::ByRank => return ranks + 1,
            Pattern::Gather | Pattern::Scatter if !is_flat_star => return ranks,
            Pattern::ReduceScatter if self.hosts.is_some() && self.contiguous => {
                ranks * (rounds + 2)
            }
            Pattern::ReduceScatter if is_flat_star && self.order == Order::Balanced => 2,
            Pattern::ReduceScatter => ranks,
            Pattern::AllReduce | Pattern::Reduce if is_flat_star => 2,
            Pattern::AllReduce if self.widens => blocks + rounds,
            Pattern::AllReduce => rounds,
            Pattern::Reduce => blocks,
            _ => return 1,
        };
        // Each partial result may also need a wide block. A hierarchy needs one for each level.
        let width = if self.widens { 3 + 2 * usize::from(self.hosts.is_some()) } else { 1 };
        partials * width + waiting
    }

    fn most_compressed_scratch(&self) -> usize {
        // How many blocks one rank may send or receive for its host.
        let led = match &self.hosts {
            Some(hosts) if is_star(self.levels[0]) => {
                let narrowest = hosts.ranks.iter().map(Vec::len).min().unwrap_or(1);
                hosts.ranks.iter().map(|ranks| ranks.len().div_ceil(narrowest)).sum()
            }
            _ => self.blocks() as usize,
        };
        let totals = usize::from(self.hosts.is_some()) << u8::from(self.widens);
        // Each has a total, which leaves compressed, and a result. An owner also receives from every host.
        led * (totals + 2) + self.leaders() as usize
    }
}

/// Whether all members send straight to the one that reduces.
pub(crate) fn is_star(algorithm: Algorithm) -> bool {
    matches!(algorithm, Algorithm::Centralized | Algorithm::Pairwise)
}
