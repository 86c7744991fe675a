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

const CHUNK: usize = Compression::CHUNK;

/// The values that the kernel handles at a time.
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
    /// this call rounds away.
    pub residual: Option<NonNull<f32>>,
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
        // Like partial means, the sum is held divided by a power of two, so that it cannot overflow.
        let headroom = (ranks.next_power_of_two() as f32).recip();
        let mean = completes_mean.then_some((headroom, ranks as f32 * headroom));
        let whole = self.count - self.count % CHUNK;
        // SAFETY: the caller's promise, and every chunk lies within `count`.
        unsafe {
            for at in (0..whole).step_by(CHUNK) {
                self.chunk(isa, at, CHUNK, mean);
            }
            if whole < self.count {
                self.chunk(isa, whole, self.count - whole, mean);
            }
        }
    }

    /// Handles `len` values from index `at`. To complete a `mean`, the inputs are multiplied by its
    /// first number, and their sum is divided by its second.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), and the values must be one chunk of the buffers.
    #[inline(always)]
    unsafe fn chunk(&self, isa: impl Isa, at: usize, len: usize, mean: Option<(f32, f32)>) {
        // Adding this changes nothing, not even the sign of a zero.
        let mut sum = [-0.0; CHUNK];
        for &Source { start, format, inputs } in self.sources {
            // SAFETY: the caller's promise.
            let values = unsafe { format.load(isa, start.add(format.bytes(at)), len) };
            let held = scale(Form { inputs, wide: false }) as f32;
            let weight = mean.map_or(1.0, |(headroom, _)| held * headroom);
            for i in 0..CHUNK {
                sum[i] += values[i] * weight;
            }
        }
        if let Some((_, divisor)) = mean {
            sum = map(sum, |value| value / divisor);
        }
        // SAFETY: the caller's promise.
        unsafe {
            let into = self.into.add(self.format.bytes(at));
            let Some(residual) = self.residual else {
                return self.format.store(isa, sum, into, len);
            };
            let residual = residual.as_ptr().add(at).cast();
            let mut errors = Format::F32.load(isa, residual, len);
            for i in 0..CHUNK {
                sum[i] += errors[i];
            }
            self.format.store(isa, sum, into, len);
            let stored = self.format.load(isa, into, len);
            for i in 0..CHUNK {
                let error = sum[i] - stored[i];
                // An infinity or a NaN would otherwise spoil every later call.
                errors[i] = if error.is_finite() { error } else { 0.0 };
            }
            Format::F32.store(isa, errors, residual, len);
        }
    }
}
