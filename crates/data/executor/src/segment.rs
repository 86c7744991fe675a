//! A call's plan, and where the blocks of one of its segments lie.

use crate::Memory;
use allrail_rail::Span;
use allrail_schedule::{Layout, Region, Schedule, Space};
use allrail_types::{Algorithm, DType, Op};
use std::ops::Range;
use std::sync::Arc;

/// Everything that follows from a call's description.
#[derive(Clone)]
pub struct Plan {
    /// This rank's steps for one segment.
    pub schedule: Arc<Schedule>,
    /// Where each segment's blocks lie.
    pub layout: Layout,
    /// The hash of the description, which the call's frames carry.
    pub digest: u64,
    /// The algorithm that the schedule follows.
    pub algorithm: Algorithm,
    /// The type of the elements.
    pub dtype: DType,
    /// The built-in reduction, if the call has one.
    pub op: Option<Op>,
    /// The size of the group.
    pub ranks: u32,
}

impl Plan {
    /// The bytes of its buffer that `region` stands for in `segment`. Wide and compressed blocks lie in
    /// the scratch memory, after the others.
    #[inline]
    pub fn locate(&self, region: Region, segment: u32) -> Range<usize> {
        let range = self.layout.locate(region, segment);
        let before = match region.space {
            Space::Wide => self.schedule.scratch_blocks as usize,
            Space::Compressed => self.schedule.total_scratch_blocks(),
            _ => 0,
        };
        let base = before * self.layout.block_bytes();
        base + range.start..base + range.end
    }

    /// The scratch memory that one segment needs.
    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.schedule.scratch_bytes(&self.layout)
    }
}

/// One segment of a call, with the memory that its steps use.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    /// The call's plan.
    pub plan: &'a Plan,
    /// The call's buffers.
    pub memory: &'a Memory,
    /// Which of the call's segments this is.
    pub number: u32,
    /// This segment's own scratch memory.
    pub scratch: Span,
}

/// A [`Segment`] that borrows nothing, so that another thread can run one of its steps.
pub struct OwnedSegment {
    plan: Plan,
    memory: Memory,
    number: u32,
    scratch: Span,
}

impl OwnedSegment {
    /// The segment.
    pub fn view(&self) -> Segment<'_> {
        let Self { ref plan, ref memory, number, scratch } = *self;
        Segment { plan, memory, number, scratch }
    }
}

impl From<Segment<'_>> for OwnedSegment {
    fn from(Segment { plan, memory, number, scratch }: Segment<'_>) -> Self {
        Self { plan: plan.clone(), memory: *memory, number, scratch }
    }
}

impl Segment<'_> {
    /// The memory that `region` stands for.
    #[inline]
    pub fn span(&self, region: Region) -> Span {
        let range = self.plan.locate(region, self.number);
        match (region.space, self.memory.input) {
            (Space::Input, Some(input)) => input.slice(range),
            (Space::Input | Space::Output, _) => self.memory.output.slice(range),
            (Space::Scratch | Space::Wide | Space::Compressed, _) => self.scratch.slice(range),
        }
    }
}
