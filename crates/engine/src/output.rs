//! How a step writes its result: through the cache, or around it if that could not hold the call's.

use crate::job::{Job, StepRef};
use crate::request::Helper;
use allrail_cache::{LINE_BYTES, end_streams, prefetch, stream};
use allrail_rail::Span;
use allrail_schedule::{Region, Space};
use allrail_types::Op;
use std::mem::MaybeUninit;

/// An output of this size would push itself out of the cache before its caller could read it.
const STREAM_FROM_BYTES: usize = 16 << 20;
/// So much is reduced or copied at a time. It is small, so that loads overlap with stores.
const STRIDE_BYTES: usize = 1024;
/// How far ahead a piece is fetched. It comes from memory or from another core's cache, and the CPU's
/// own prefetcher stops at the end of each page.
const AHEAD_BYTES: usize = 4096;

#[repr(align(64))]
struct Stage([MaybeUninit<u8>; STRIDE_BYTES]);

impl<T> Job<T> {
    /// Whether step `at` is the last to touch `into`, in an output that large.
    #[inline]
    pub fn streams(&self, at: StepRef, into: Region) -> bool {
        self.memory.output.len() >= STREAM_FROM_BYTES
            && into.space == Space::Output
            && self.plan.schedule.steps[at.step as usize].unlocks.is_empty()
    }

    /// Reduces `sources`, each as long as `into`, of which `piece` is the least likely to be in the
    /// cache. Returns false if the caller's reduction failed.
    ///
    /// # Safety
    /// The schedule must allow the step to touch this memory now.
    #[inline]
    #[must_use]
    pub unsafe fn reduce(
        &self,
        into: Span,
        sources: &[*const u8],
        piece: *const u8,
        last: bool,
        streams: bool,
    ) -> bool {
        let divisor = if last && self.call.op == Some(Op::Mean) { self.ranks } else { 1 };
        let size = self.call.dtype.size();
        // SAFETY: the caller's promise. Regions are the same blocks or apart, and a helper lives
        // as long as the buffers.
        unsafe {
            match (self.memory.helper, sources) {
                (Helper::Kernel(kernel), &[a, b]) if into.len() > STRIDE_BYTES => {
                    // In place, the lines are in the cache already.
                    let streams = streams && !sources.contains(&into.start().cast_const());
                    in_strides(into, size, piece, streams, |to, at, len| {
                        kernel.apply(to, &[a.add(at), b.add(at)], len / size, divisor)
                    });
                }
                (Helper::Kernel(kernel), _) => {
                    kernel.apply(into.start(), sources, into.len() / size, divisor)
                }
                (Helper::Custom(custom), _) => {
                    return allrail_reduce::in_default_float_mode(|| {
                        custom.as_ref().reduce(into, sources)
                    });
                }
                _ => {}
            }
        }
        true
    }
}

/// Fills `into` with what `make` puts at an address, given the offset and length of whole elements.
/// `piece` is fetched ahead of that.
///
/// # Safety
/// `into` must be writable, and `make` must fill what it is asked to.
#[inline]
unsafe fn in_strides(
    into: Span,
    element_bytes: usize,
    piece: *const u8,
    streams: bool,
    make: impl Fn(*mut u8, usize, usize),
) {
    let mut stage = Stage([MaybeUninit::uninit(); _]);
    let stage = stage.0.as_mut_ptr().cast();
    // The first part ends at a line's end, so that the others have no ragged ones.
    let mut end = into.start().align_offset(LINE_BYTES) / element_bytes * element_bytes;
    let (mut at, mut fetched) = (0, 0);
    while at < into.len() {
        // What follows the piece may be about to be written by its sender.
        let horizon = (end + AHEAD_BYTES).min(into.len());
        prefetch(piece.wrapping_add(fetched), horizon - fetched);
        let (to, len) = (into.start().wrapping_add(at), end.min(into.len()) - at);
        make(if streams { stage } else { to }, at, len);
        if streams {
            // SAFETY: the caller's promise. No two parts overlap, and the streams end below.
            unsafe { stream(to, std::slice::from_raw_parts(stage, len)) };
        }
        (at, end, fetched) = (end, end + STRIDE_BYTES, horizon);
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
    // SAFETY: the caller's promise, and the streams end at once.
    unsafe {
        if to.addr().abs_diff(from.addr()) < len || len == 0 {
            to.copy_from(from, len);
        } else if streams {
            stream(to, std::slice::from_raw_parts(from, len));
            end_streams();
        } else {
            allrail_cache::copy(to, std::slice::from_raw_parts(from, len));
        }
    }
}
