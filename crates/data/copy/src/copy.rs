//! Long copies, with ordinary or streaming stores. Streaming stores bypass the cache, so the lines
//! that they overwrite need not be read first.

use crate::LINE_BYTES;

/// Below this, the C library copies with vectors on every CPU.
const LONG_BYTES: usize = 2048;

/// Copies `from` with ordinary stores.
///
/// # Safety
/// `to` must be writable for `from.len()` bytes, and must not overlap `from`.
#[inline]
pub unsafe fn copy(to: *mut u8, from: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe {
        if from.len() >= LONG_BYTES && memcpy_may_be_slow() {
            by_lines::<false>(to, from);
        } else {
            to.copy_from_nonoverlapping(from.as_ptr(), from.len());
        }
    }
}

/// Copies `from` with streaming stores, on CPUs that have them.
///
/// # Safety
/// `to` must be writable for `from.len()` bytes, and must not overlap `from`. Nothing may touch the
/// written bytes before this thread has called [`end_streams`].
#[inline]
pub unsafe fn stream(to: *mut u8, from: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe { by_lines::<true>(to, from) }
}

/// A fence that orders this thread's streaming stores before whatever it does next.
#[inline]
pub fn end_streams() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
}

/// glibc may copy with `rep movsb`, which AMD's CPUs run several times slower at some pairs of addresses.
fn memcpy_may_be_slow() -> bool {
    // Only AMD's CPUs have this feature, and std caches the answer.
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// # Safety
/// As for [`stream`] or [`copy`].
#[inline]
unsafe fn by_lines<const STREAMS: bool>(to: *mut u8, from: &[u8]) {
    let (head, rest) = from.split_at(to.align_offset(LINE_BYTES).min(from.len()));
    // SAFETY: the caller's promise. The three parts make up `from`, and the second is aligned.
    unsafe {
        let done = head.len() + lines::<STREAMS>(to.add(head.len()), rest);
        for (at, part) in [(0, head), (done, &from[done..])] {
            if !part.is_empty() {
                to.add(at).copy_from_nonoverlapping(part.as_ptr(), part.len());
            }
        }
    }
}

/// Copies whole cache lines of `from` to the aligned `to`. Returns how many bytes it copied.
#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn lines<const STREAMS: bool>(to: *mut u8, from: &[u8]) -> usize {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256};

    /// The CPU's own prefetcher stops at the end of each page.
    const AHEAD_BYTES: usize = 2048;

    #[target_feature(enable = "avx")]
    unsafe fn with_avx<const STREAMS: bool>(to: *mut u8, from: &[u8]) -> usize {
        let len = from.len() / LINE_BYTES * LINE_BYTES;
        for line in (0..len).step_by(LINE_BYTES) {
            if let Some(ahead) = from.get(line + AHEAD_BYTES) {
                crate::prefetch(ahead, 1);
            }
            for at in [line, line + 32] {
                // SAFETY: both are within `len`, and `to` is aligned.
                unsafe {
                    let half = _mm256_loadu_si256(from.as_ptr().add(at).cast());
                    if STREAMS {
                        _mm256_stream_si256(to.add(at).cast(), half);
                    } else {
                        _mm256_store_si256(to.add(at).cast(), half);
                    }
                }
            }
        }
        len
    }

    // SAFETY: the caller's promise, and the CPU has AVX.
    if is_x86_feature_detected!("avx") { unsafe { with_avx::<STREAMS>(to, from) } } else { 0 }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn lines<const STREAMS: bool>(_: *mut u8, _: &[u8]) -> usize {
    0
}

#[test]
fn each_way_copies_any_length_to_any_place_and_nothing_more() {
    let from: Vec<u8> = (1..=251).cycle().take(LONG_BYTES + 128).collect();
    let ways: [unsafe fn(*mut u8, &[u8]); 3] = [copy, stream, by_lines::<false>];
    for len in (0..255).chain(LONG_BYTES - 1..from.len()) {
        for (start, way) in (0..LINE_BYTES).flat_map(|start| ways.map(|way| (start, way))) {
            let mut to = vec![0; len + 2 * LINE_BYTES];
            let mut expected = to.clone();
            // SAFETY: there is room, and the streams end before it is read.
            unsafe { way(to[start..].as_mut_ptr(), &from[..len]) };
            end_streams();
            expected[start..][..len].copy_from_slice(&from[..len]);
            assert_eq!(to, expected);
        }
    }
}
