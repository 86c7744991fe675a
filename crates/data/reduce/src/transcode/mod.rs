//! The kernel of compressed calls. It adds buffers of any formats in `f32`, and stores the sum in
//! any format. With one source, that compresses or decompresses.

mod format;
mod int8;
#[cfg(test)]
mod tests;

pub use format::Format;

use crate::fold::map;
use crate::isa::{self, Isa};
use crate::mean::scale;
use crate::{Form, in_default_float_mode};
use allrail_types::Compression;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, compiler_fence};

const CHUNK: usize = Compression::CHUNK;

/// How many chunks go through each stage together. One chunk's stages all wait for each other, and
/// alone would leave most of the CPU idle.
const BATCH: usize = 4;

/// The values that share a scale.
type Chunk = [f32; CHUNK];

/// A compiled [`Transcode::run_with`].
pub(crate) type TranscodeFn = unsafe fn(&Transcode<'_>);

/// One buffer that is added.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// Its first byte.
    pub start: *const u8,
    /// How it stores its values.
    pub format: Format,
    /// How many ranks' inputs are in it.
    pub inputs: u32,
}

/// The arguments of the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Transcode<'a> {
    /// The buffers to add, from left to right. There is at least one.
    pub sources: &'a [Source],
    /// The first byte of the result.
    pub into: *mut u8,
    /// How the result stores its values.
    pub format: Format,
    /// How many values each buffer has.
    pub count: usize,
    /// Whether the buffers hold means. Several sources must then have all ranks' inputs between them.
    pub is_mean: bool,
    /// What an earlier call has rounded away. It is added to the sum, and then replaced with what
    /// this call rounds away. Where the sum is zero it waits for a later call, since an optimizer
    /// ignores the result for a parameter that nobody has used.
    pub residual: Option<NonNull<f32>>,
}

/// How a mean is completed. Like a partial mean, its sum is held divided by a power of two, so that
/// it cannot overflow.
#[derive(Clone, Copy)]
struct MeanScaling {
    /// What each input is multiplied by.
    headroom: f32,
    /// What their sum is then divided by.
    divisor: f32,
}

impl Transcode<'_> {
    /// Runs the kernel, in the best instructions that this CPU has.
    ///
    /// # Safety
    ///
    /// Every source must be readable, and the result and any residual writable, for `count` values.
    /// The result may equal a source of the same format, but nothing else may overlap it or the
    /// residual. No pointer needs to be aligned.
    pub unsafe fn run(&self) {
        // SAFETY: the entry is from a set that this CPU has; the caller vouches for the memory.
        in_default_float_mode(|| unsafe { (isa::best().transcode)(self) })
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run).
    #[inline(always)]
    pub(crate) unsafe fn run_with(&self, isa: impl Isa) {
        let ranks: u32 = self.sources.iter().map(|source| source.inputs).sum();
        let completes_mean = self.is_mean && self.sources.len() > 1;
        let headroom = (ranks.next_power_of_two() as f32).recip();
        let mean =
            completes_mean.then_some(MeanScaling { headroom, divisor: ranks as f32 * headroom });
        let whole = self.count - self.count % CHUNK;
        let mut sums = [[0.0; CHUNK]; BATCH];
        // SAFETY: the caller's promise, and every chunk lies within `count`.
        unsafe {
            for at in (0..whole).step_by(BATCH * CHUNK) {
                let chunks = BATCH.min((whole - at) / CHUNK);
                self.batch(isa, &mut sums[..chunks], at, CHUNK, mean);
            }
            if whole < self.count {
                self.batch(isa, &mut sums[..1], whole, self.count - whole, mean);
            }
        }
    }

    /// Handles as many chunks as `sums` has room for, of `len` values each, from index `first` on.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), and these must be chunks of the buffers.
    #[inline(always)]
    unsafe fn batch(
        &self,
        isa: impl Isa,
        sums: &mut [Chunk],
        first: usize,
        len: usize,
        mean: Option<MeanScaling>,
    ) {
        let starts = || (first..).step_by(CHUNK);
        let into = |at| self.into.wrapping_add(self.format.bytes(at));
        let residual = self.residual.map(NonNull::as_ptr);
        // SAFETY: the caller's promise. All sources of a chunk are read before its result is written.
        unsafe {
            for (index, &Source { start, format, inputs }) in self.sources.iter().enumerate() {
                let held = scale(Form { inputs, wide: false }) as f32;
                let weight = mean.map_or(1.0, |mean| held * mean.headroom);
                for (sum, at) in sums.iter_mut().zip(starts()) {
                    let values = format.load(isa, start.add(format.bytes(at)), len);
                    let values = map(values, |value| value * weight);
                    *sum = if index == 0 { values } else { zip(*sum, values, |a, b| a + b) };
                }
            }
            if let Some(MeanScaling { divisor, .. }) = mean {
                for sum in sums.iter_mut() {
                    *sum = map(*sum, |value| value / divisor);
                }
            }
            if let Some(residual) = residual {
                for (sum, at) in sums.iter_mut().zip(starts()) {
                    let residual = residual.add(at).cast();
                    let errors = Format::F32.load(isa, residual, len);
                    let waiting =
                        zip(*sum, errors, |sum, error| if sum == 0.0 { error } else { 0.0 });
                    format::write(waiting, residual, len);
                    *sum =
                        zip(*sum, errors, |sum, error| if sum == 0.0 { sum } else { sum + error });
                }
            }
            for (sum, at) in sums.iter().zip(starts()) {
                self.format.store(isa, *sum, into(at), len);
            }
            if let Some(residual) = residual {
                for (sum, at) in sums.iter().zip(starts()) {
                    let errors = zip(*sum, self.format.load(isa, into(at), len), |a, b| a - b);
                    // An infinity or a NaN would otherwise spoil every later call.
                    let errors = map(errors, |error| if error.is_finite() { error } else { 0.0 });
                    let residual = residual.add(at).cast();
                    let waiting = Format::F32.load(isa, residual, len);
                    format::write(zip(errors, waiting, |a, b| a + b), residual, len);
                }
            }
        }
    }
}

#[inline(always)]
fn zip(mut left: Chunk, right: Chunk, combine: impl Fn(f32, f32) -> f32) -> Chunk {
    // Emits nothing, but keeps the compiler from vectorising across chunks instead, with gathers.
    compiler_fence(Ordering::SeqCst);
    for i in 0..CHUNK {
        left[i] = combine(left[i], right[i]);
    }
    left
}
