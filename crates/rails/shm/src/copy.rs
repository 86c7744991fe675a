//! Copies payloads into a ring with ordinary or streaming stores, whichever is faster at the moment.
//!
//! Between cores that share a cache, ordinary stores win. Between chiplets or sockets every cache
//! line must be taken from the reader and then fetched back, and streaming stores are about four
//! times as fast. Threads move, and a virtual machine hides its layout, so each link measures both.

use allrail_copy::{end_streams, stream};
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

/// Shorter payloads always go through the cache.
const LEAST_BYTES: usize = 2048;
/// One copy in this many is timed.
const TIME_EVERY: u32 = 8;
/// One copy in this many uses the slower kind of store, in case that has become the faster.
const PROBE_EVERY: u32 = 64;

/// The measurements for one size class: payloads within a factor of two in length.
#[derive(Clone, Copy, Default)]
struct SizeClass {
    copies: u32,
    streams: bool,
    /// The last two costs, in picoseconds a byte, of cached and of streaming copies.
    costs: [[u32; 2]; 2],
}

impl SizeClass {
    fn record(&mut self, streamed: bool, cost: u32) {
        let costs = &mut self.costs[usize::from(streamed)];
        *costs = [costs[1], cost];
        // Take the lower of the two costs, since an interruption only ever adds time.
        let [cached, streaming] = self.costs.map(|[older, newer]| u64::from(older.min(newer)));
        // Streaming must win clearly, because it also makes the reader go to memory.
        self.streams = streaming > 0 && cached > streaming * 3 / 2;
    }
}

#[derive(Default)]
pub struct Copier([SizeClass; 8]);

impl Copier {
    /// # Safety
    /// `to` must be writable for `from.len()` bytes.
    #[inline]
    pub unsafe fn copy(&mut self, to: *mut u8, from: &[u8]) {
        // SAFETY: the caller's promise.
        unsafe {
            if from.len() < LEAST_BYTES { copy(to, from, false) } else { self.copy_long(to, from) }
        }
    }

    unsafe fn copy_long(&mut self, to: *mut u8, from: &[u8]) {
        let class = &mut self.0[((from.len() / LEAST_BYTES).ilog2() as usize).min(7)];
        class.copies = class.copies.wrapping_add(1);
        let streams = class.streams != class.copies.is_multiple_of(PROBE_EVERY);
        let start = class.copies.is_multiple_of(TIME_EVERY).then(Instant::now);
        // SAFETY: the caller's promise.
        unsafe { copy(to, from, streams) };
        if let Some(start) = start {
            // Stores that are still buffered are part of the cost.
            fence(Ordering::SeqCst);
            let cost = start.elapsed().as_nanos() * 1000 / from.len() as u128;
            class.record(streams, cost.try_into().unwrap_or(u32::MAX));
        }
    }
}

/// # Safety
/// As for [`Copier::copy`].
#[inline]
unsafe fn copy(to: *mut u8, from: &[u8], streams: bool) {
    // SAFETY: the caller's promise, and `end_streams` follows at once.
    unsafe {
        if streams {
            stream(to, from);
            end_streams();
        } else {
            allrail_copy::copy(to, from);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_streams_only_while_that_is_clearly_faster() {
        let mut class = SizeClass::default();
        let mut after = |streamed, costs: &[u32]| {
            costs.iter().for_each(|&cost| class.record(streamed, cost));
            class.streams
        };
        assert!(!after(false, &[300, 300]));
        assert!(after(true, &[60, 60]));
        assert!(after(true, &[9000]));
        assert!(!after(false, &[40]));
    }
}
