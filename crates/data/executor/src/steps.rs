//! The steps that write memory: reductions, copies and receives.

use crate::Segment;
use crate::arithmetic::copy;
use allrail_rail::Span;
use allrail_reduce::Leaf;
use allrail_schedule::{Action, Region};
use allrail_types::DType;
use smallvec::SmallVec;

/// Why a step has no result.
#[derive(Clone, Copy, Debug)]
pub enum StepError {
    /// The piece does not have the length that the receive expects.
    WrongLength,
    /// The caller's own reduction panicked.
    ReductionFailed,
}

impl Segment<'_> {
    /// Runs a step that needs no peer, and returns how many bytes it has read.
    ///
    /// # Safety
    /// The step must be ready and unfinished, and the call's memory must be valid.
    #[inline]
    pub unsafe fn run_local(&self, step: u32) -> Result<usize, StepError> {
        match self.plan.schedule.steps[step as usize].action {
            Action::Reduce { ref sources, into, inputs } => {
                let wide = [sources[0], sources[sources.len() - 1], into].map(Region::is_wide);
                let operands = self.operands(inputs, sources.len(), wide);
                let streams = self.streams(step, into);
                let into = self.span(into);
                let start = |&source| self.span(source).start().cast_const();
                let sources: SmallVec<[_; 16]> = sources.iter().map(start).collect();
                // SAFETY: every step that touches this memory has finished or waits for this one.
                let worked = unsafe { self.reduce(into, &sources, 0, &operands, streams) };
                worked.then(|| into.len() * sources.len()).ok_or(StepError::ReductionFailed)
            }
            Action::ReduceTree { ref sources, into, ref inputs } => {
                let streams = self.streams(step, into);
                let into = self.span(into);
                let leaf = |(&source, &inputs)| Leaf { start: self.span(source).start(), inputs };
                let leaves: SmallVec<[_; 16]> = sources.iter().zip(inputs).map(leaf).collect();
                // SAFETY: as above.
                unsafe { self.reduce_tree(into, &leaves, streams) };
                Ok(into.len() * leaves.len())
            }
            Action::Transcode { ref sources, into, ref inputs } => {
                // SAFETY: as above.
                Ok(unsafe { self.transcode(sources, inputs, into) })
            }
            Action::Copy { from, into } => {
                let streams = self.streams(step, into);
                let from = self.span(from);
                let into = self.span(into);
                // SAFETY: as above.
                unsafe { copy(into.start(), from.start(), into.len().min(from.len()), streams) };
                Ok(into.len())
            }
            Action::Send { .. } | Action::Receive { .. } => unreachable!("these need a peer"),
        }
    }

    /// Where a rail may write the piece of the receive `step` directly. `None` if the piece must be
    /// reduced or checked first.
    #[inline]
    pub fn destination(&self, step: u32) -> Option<Span> {
        match self.plan.schedule.steps[step as usize].action {
            Action::Receive { into, combine: None, .. } if self.plan.dtype != DType::Bool => {
                Some(self.span(into))
            }
            _ => None,
        }
    }

    /// Copies or reduces a whole piece into the destination of the receive `step`.
    ///
    /// # Safety
    /// The receive must be posted and unfinished, and the call's memory must be valid.
    #[inline]
    pub unsafe fn receive(&self, step: u32, piece: &[u8]) -> Result<(), StepError> {
        let Action::Receive { into, combine, .. } = self.plan.schedule.steps[step as usize].action
        else {
            unreachable!("only receives are posted");
        };
        let into_wide = into.is_wide();
        let piece_wide = combine.map_or(into_wide, |combine| combine.incoming_wide);
        let streams = self.streams(step, into);
        let into = self.span(into);
        if into.len() << u8::from(piece_wide) != piece.len() << u8::from(into_wide) {
            return Err(StepError::WrongLength);
        }
        if let Some(combine) = combine {
            let own = self.span(combine.with).start().cast_const();
            let side = usize::from(!combine.incoming_first);
            let mut sources = [own; 2];
            let mut wide = [combine.with.is_wide(), combine.with.is_wide(), into_wide];
            sources[side] = piece.as_ptr();
            wide[side] = piece_wide;
            let operands = self.operands(combine.inputs, 2, wide);
            // SAFETY: a posted receive has finished waiting for the steps that touch its memory.
            if !unsafe { self.reduce(into, &sources, side, &operands, streams) } {
                return Err(StepError::ReductionFailed);
            }
        } else if self.plan.dtype == DType::Bool {
            // A peer may send any byte, but only 0 and 1 are valid in the caller's memory.
            // SAFETY: as above.
            let bools = unsafe { into.bytes_mut() };
            bools.iter_mut().zip(piece).for_each(|(value, byte)| *value = u8::from(*byte != 0));
        } else {
            // SAFETY: as above.
            unsafe { copy(into.start(), piece.as_ptr(), piece.len(), streams) };
        }
        Ok(())
    }
}
