//! How a step writes its result: through the cache, or with streaming stores if the output is large.

use crate::{CallExtra, Segment};
use allrail_copy::{LINE_BYTES, end_streams, prefetch, stream};
use allrail_rail::Span;
use allrail_reduce::{Form, Leaf, Operands};
use allrail_schedule::{Region, Space};
use std::mem::MaybeUninit;

/// An output of this size would evict itself from the cache before the caller could read it.
const STREAM_FROM_BYTES: usize = 16 << 20;
/// How much is reduced or copied at a time. It is small, so that loads overlap with stores.
const STRIDE_BYTES: usize = 1024;
/// How far ahead a piece is prefetched. The piece comes from memory or from another core's cache, and
/// the CPU's own prefetcher stops at the end of each page.
const AHEAD_BYTES: usize = 4096;

#[repr(align(64))]
struct StagingBuffer([MaybeUninit<u8>; STRIDE_BYTES]);

impl Segment<'_> {
    /// Whether to use streaming stores: the output is large, and `step` is the last to touch `into`.
    #[inline]
    pub(crate) fn streams(&self, step: u32, into: Region) -> bool {
        self.memory.output.len() >= STREAM_FROM_BYTES
            && into.space == Space::Output
            && self.plan.schedule.steps[step as usize].unlocks.is_empty()
    }

    /// Describes the operands of a reduction with this many `sources`. Each array has an entry for the
    /// first source and one for all the others. `wide` has a third, for the result.
    #[inline]
    pub(crate) fn operands(&self, inputs: [u32; 2], sources: usize, wide: [bool; 3]) -> Operands {
        Operands {
            first: Form { inputs: inputs[0], wide: wide[0] },
            rest: Form { inputs: inputs[1], wide: wide[1] },
            result: Form { inputs: inputs[0] + (sources as u32 - 1) * inputs[1], wide: wide[2] },
            ranks: self.plan.ranks,
        }
    }

    /// Reduces `sources`, and returns false if a custom reduction failed. The source at index `cold` is
    /// the least likely to be in the cache, so it is prefetched.
    ///
    /// # Safety
    /// The schedule must allow the step to touch this memory now.
    #[inline]
    #[must_use]
    pub(crate) unsafe fn reduce(
        &self,
        into: Span,
        sources: &[*const u8],
        cold: usize,
        operands: &Operands,
        streams: bool,
    ) -> bool {
        let Operands { first, rest, result, .. } = *operands;
        // These convert a length in the result to one in the call's own type, and to one in a source.
        let narrow = |bytes: usize| bytes >> u8::from(result.wide);
        let in_source = |form: Form, bytes| narrow(bytes) << u8::from(form.wide);
        // SAFETY: the caller's promise. Regions are identical or disjoint, and a `CallExtra` is valid as long
        // as the buffers.
        unsafe {
            match (self.memory.extra, sources) {
                (CallExtra::Kernel(kernel), &[a, b]) if into.len() > STRIDE_BYTES => {
                    // A reduction in place has the result's cache lines loaded already.
                    let streams = streams && !sources.contains(&into.start().cast_const());
                    let element_bytes = self.plan.dtype.size() << u8::from(result.wide);
                    let fetch = |at, len| {
                        let form = [first, rest][cold];
                        prefetch(sources[cold].add(in_source(form, at)), in_source(form, len));
                    };
                    in_strides(into, element_bytes, streams, fetch, |to, at, len| {
                        let sources = [a.add(in_source(first, at)), b.add(in_source(rest, at))];
                        kernel.apply(to, &sources, narrow(len), operands)
                    });
                }
                (CallExtra::Kernel(kernel), _) => {
                    kernel.apply(into.start(), sources, narrow(into.len()), operands)
                }
                (CallExtra::Custom(custom), _) => {
                    return allrail_reduce::in_default_float_mode(|| {
                        custom.as_ref().reduce(into, sources)
                    });
                }
                _ => {}
            }
        }
        true
    }

    /// Reduces `leaves` along the balanced tree.
    ///
    /// # Safety
    /// The schedule must allow the step to touch this memory now.
    pub(crate) unsafe fn reduce_tree(&self, into: Span, leaves: &[Leaf], streams: bool) {
        let CallExtra::Kernel(kernel) = self.memory.extra else {
            unreachable!("only built-in reductions have wide partial results");
        };
        // A reduction in place has the result's cache lines loaded already.
        let streams = streams && leaves.iter().all(|leaf| leaf.start != into.start());
        // SAFETY: the caller's promise. Regions are identical or disjoint.
        unsafe {
            in_strides(
                into,
                self.plan.dtype.size(),
                streams,
                |_, _| {},
                |to, at, len| kernel.apply_tree(to, leaves, at..at + len, self.plan.ranks),
            );
        }
    }
}

/// Fills `into` one stride at a time. `make(to, offset, len)` writes one stride of whole elements to
/// the address `to`. `fetch(offset, len)` is called earlier, to prefetch the sources.
///
/// # Safety
/// `into` must be writable, and `make` must fill what it is asked to.
#[inline]
unsafe fn in_strides(
    into: Span,
    element_bytes: usize,
    streams: bool,
    fetch: impl Fn(usize, usize),
    make: impl Fn(*mut u8, usize, usize),
) {
    let mut staging = StagingBuffer([MaybeUninit::uninit(); _]);
    let staging = staging.0.as_mut_ptr().cast();
    // The first stride ends at the end of a cache line, so that the others are aligned.
    let mut end = into.start().align_offset(LINE_BYTES) / element_bytes * element_bytes;
    let mut at = 0;
    let mut fetched = 0;
    while at < into.len() {
        // Never prefetch past the piece: its sender may be about to write there.
        let horizon = (end + AHEAD_BYTES).min(into.len());
        fetch(fetched, horizon - fetched);
        let to = into.start().wrapping_add(at);
        let len = end.min(into.len()) - at;
        make(if streams { staging } else { to }, at, len);
        if streams {
            // SAFETY: the caller's promise. No two strides overlap, and `end_streams` follows below.
            unsafe { stream(to, std::slice::from_raw_parts(staging, len)) };
        }
        at = end;
        end += STRIDE_BYTES;
        fetched = horizon;
    }
    if streams {
        end_streams();
    }
}

/// Copies `len` bytes. A caller's input may be the very block that it is copied to.
///
/// # Safety
/// The schedule must allow the step to touch this memory now.
#[inline]
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize, streams: bool) {
    // SAFETY: the caller's promise, and `end_streams` follows at once.
    unsafe {
        if to.addr().abs_diff(from.addr()) < len || len == 0 {
            to.copy_from(from, len);
        } else if streams {
            stream(to, std::slice::from_raw_parts(from, len));
            end_streams();
        } else {
            allrail_copy::copy(to, std::slice::from_raw_parts(from, len));
        }
    }
}
