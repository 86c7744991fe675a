//! The instructions that schedules are made of.

use crate::Layout;
use allrail_types::Rank;
use smallvec::SmallVec;

/// One of a call's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// What the caller passed in. Read-only, and unused by a call in place.
    Input,
    /// Where the result goes.
    Output,
    /// Working space for elements of the call's type, private to one segment.
    Scratch,
    /// Working space for partial results of 16-bit floats, held as `f32`. Its blocks are twice as long.
    Wide,
    /// Working space for compressed blocks, which travel between hosts.
    Compressed,
}

/// Neighbouring blocks of one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The buffer.
    pub space: Space,
    /// The position of the first block in that buffer.
    pub at: u32,
    /// How many blocks.
    pub blocks: u32,
    /// Which of the call's blocks the first block holds. That decides the region's length in bytes.
    pub holds: u32,
}

impl Region {
    /// The `blocks` blocks that follow the first `skip`.
    pub fn part(self, skip: u32, blocks: u32) -> Self {
        debug_assert!(skip + blocks <= self.blocks);
        Self { at: self.at + skip, holds: self.holds + skip, blocks, ..self }
    }

    /// Whether it holds 16-bit floats as `f32`.
    #[inline]
    pub fn is_wide(self) -> bool {
        self.space == Space::Wide
    }

    /// Whether it holds compressed values.
    #[inline]
    pub fn is_compressed(self) -> bool {
        self.space == Space::Compressed
    }

    pub(crate) fn cells(self) -> impl Iterator<Item = (Space, u32)> {
        (self.at..self.at + self.blocks).map(move |at| (self.space, at))
    }
}

/// How a received piece is reduced on its way into place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Combine {
    /// The other operand.
    pub with: Region,
    /// Whether the piece is the left operand. Ranks that compute the same value keep the same
    /// order, so that they get the same bits.
    pub incoming_first: bool,
    /// Whether the piece holds 16-bit floats as `f32`.
    pub incoming_wide: bool,
    /// How many ranks' inputs are in the left operand, and in the right. A mean needs them.
    pub inputs: [u32; 2],
}

/// One thing that a rank does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants' docs cover their fields")]
pub enum Action {
    /// Sends `from` as message `slot` of those that go to `peer`.
    Send { peer: Rank, slot: u16, from: Region },
    /// Receives message `slot` of those that come from `peer`.
    Receive { peer: Rank, slot: u16, into: Region, combine: Option<Combine> },
    /// Reduces `sources` from left to right. `inputs` is how many ranks' inputs are in the first
    /// source, and in each of the others.
    Reduce { sources: Vec<Region>, into: Region, inputs: [u32; 2] },
    /// Reduces 16-bit floats along the balanced tree, with partial results as `f32`. No region is
    /// wide. `inputs` is how many ranks' inputs are in each source.
    ReduceTree { sources: Vec<Region>, into: Region, inputs: Vec<u32> },
    /// Adds `sources` from left to right in `f32`. It is the only step that compresses or
    /// decompresses: any of its regions may be compressed. Each is one block. `inputs` is how many
    /// ranks' inputs are in each source.
    Transcode { sources: Vec<Region>, into: Region, inputs: Vec<u32> },
    /// Copies within this rank.
    Copy { from: Region, into: Region },
}

impl Action {
    pub(crate) fn reads(&self) -> &[Region] {
        match self {
            Self::Send { from, .. } | Self::Copy { from, .. } => std::slice::from_ref(from),
            Self::Receive { combine: Some(combine), .. } => std::slice::from_ref(&combine.with),
            Self::Receive { combine: None, .. } => &[],
            Self::Reduce { sources, .. }
            | Self::ReduceTree { sources, .. }
            | Self::Transcode { sources, .. } => sources,
        }
    }

    pub(crate) fn writes(&self) -> Option<Region> {
        match *self {
            Self::Send { .. } => None,
            Self::Receive { into, .. }
            | Self::Reduce { into, .. }
            | Self::ReduceTree { into, .. }
            | Self::Transcode { into, .. }
            | Self::Copy { into, .. } => Some(into),
        }
    }
}

/// An action and its dependencies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What to do.
    pub action: Action,
    /// How many steps must finish before this one starts.
    pub waits: u32,
    /// The steps that wait for this one.
    pub unlocks: SmallVec<[u32; 4]>,
}

/// What one rank does for one segment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// The steps, each after all that it waits for.
    pub steps: Vec<Step>,
    /// How many blocks of scratch space the steps use.
    pub scratch_blocks: u32,
    /// How many wide blocks the steps use. These lie after the scratch blocks.
    pub wide_blocks: u32,
    /// How many compressed blocks the steps use. These lie after the wide blocks.
    pub compressed_blocks: u32,
    /// Every receive's peer, slot and step, sorted.
    pub(crate) receives: Vec<(Rank, u16, u32)>,
    /// Every send's peer, slot and step, sorted.
    pub(crate) sends: Vec<(Rank, u16, u32)>,
}

impl Schedule {
    /// The space that the scratch and wide blocks take, in ordinary blocks.
    #[inline]
    pub fn total_scratch_blocks(&self) -> usize {
        (self.scratch_blocks + 2 * self.wide_blocks) as usize
    }

    /// The memory that one segment needs for its scratch, wide and compressed blocks.
    #[inline]
    pub fn scratch_bytes(&self, layout: &Layout) -> usize {
        self.total_scratch_blocks() * layout.block_bytes()
            + self.compressed_blocks as usize * layout.compressed_block_bytes()
    }

    /// The step that receives message `slot` from `peer`.
    #[inline]
    pub fn receive_step(&self, peer: Rank, slot: u16) -> Option<u32> {
        find(&self.receives, peer, slot)
    }

    /// The step that sends message `slot` to `peer`.
    #[inline]
    pub fn send_step(&self, peer: Rank, slot: u16) -> Option<u32> {
        find(&self.sends, peer, slot)
    }

    /// The ranks that it exchanges messages with. Some may repeat.
    pub fn peers(&self) -> impl Iterator<Item = Rank> {
        self.sends.iter().chain(&self.receives).map(|&(peer, ..)| peer)
    }
}

#[inline]
fn find(table: &[(Rank, u16, u32)], peer: Rank, slot: u16) -> Option<u32> {
    let found = table.binary_search_by_key(&(peer, slot), |&(peer, slot, _)| (peer, slot));
    found.ok().map(|index| table[index].2)
}
