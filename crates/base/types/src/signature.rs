//! What each operation takes. All checks of a call's arguments follow from this table.

use crate::Operation;

/// How much of a call's data one of its two buffers holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    /// The operation does not use this buffer.
    Nothing,
    /// One block, which in an all-reduce is all of the data.
    OneBlock,
    /// One block on the root. Other ranks do not use this buffer.
    OneBlockAtRoot,
    /// A block for each rank.
    AllBlocks,
    /// A block for each rank on the root. Other ranks do not use this buffer.
    AllBlocksAtRoot,
}

impl Holds {
    /// Whether a rank uses the buffer.
    #[inline]
    pub const fn is_used(self, at_root: bool) -> bool {
        match self {
            Self::Nothing => false,
            Self::OneBlock | Self::AllBlocks => true,
            Self::OneBlockAtRoot | Self::AllBlocksAtRoot => at_root,
        }
    }
}

/// The arguments of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    /// What the input buffer holds.
    pub input: Holds,
    /// What the output buffer holds.
    pub output: Holds,
    /// Whether the operation needs a reduction.
    pub reduces: bool,
    /// Whether the operation needs a root. A message's peer does not count as one.
    pub has_root: bool,
}

impl Operation {
    /// The arguments that this operation takes.
    #[inline]
    pub const fn signature(self) -> Signature {
        use {Holds::*, Operation::*};
        let (input, output, reduces, has_root) = match self {
            AllReduce => (OneBlock, OneBlock, true, false),
            Reduce => (OneBlock, OneBlockAtRoot, true, true),
            Broadcast => (Nothing, OneBlock, false, true),
            AllGather | AllGatherUneven => (OneBlock, AllBlocks, false, false),
            Gather | GatherUneven => (OneBlock, AllBlocksAtRoot, false, true),
            Scatter | ScatterUneven => (AllBlocksAtRoot, OneBlock, false, true),
            ReduceScatter | ReduceScatterUneven => (AllBlocks, OneBlock, true, false),
            AllToAll | AllToAllUneven => (AllBlocks, AllBlocks, false, false),
            Send => (OneBlock, Nothing, false, false),
            Receive => (Nothing, OneBlock, false, false),
            // A tensor's buffer is allocated later, once a vote has given its length.
            Barrier | BroadcastTensor => (Nothing, Nothing, false, false),
        };
        Signature { input, output, reduces, has_root }
    }

    /// The form of this operation with a count for each block. `None` if it has no block for each
    /// rank.
    #[inline]
    pub const fn uneven(self) -> Option<Self> {
        use Operation::*;
        match self {
            AllGather | AllGatherUneven => Some(AllGatherUneven),
            Gather | GatherUneven => Some(GatherUneven),
            Scatter | ScatterUneven => Some(ScatterUneven),
            ReduceScatter | ReduceScatterUneven => Some(ReduceScatterUneven),
            AllToAll | AllToAllUneven => Some(AllToAllUneven),
            _ => None,
        }
    }

    /// Whether this operation has a count for each block.
    #[inline]
    pub fn is_uneven(self) -> bool {
        self.uneven() == Some(self)
    }

    /// Whether this is a send or a receive. Those are not ordered with the group's collectives.
    #[inline]
    pub const fn is_message(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }
}
