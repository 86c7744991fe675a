//! Prefetches, and copies that can bypass the cache.
#![allow(unsafe_code)]

mod copy;

pub use copy::{copy, end_streams, stream};

/// The size of a cache line.
pub const LINE_BYTES: usize = 64;

/// Prefetches `len` bytes at `start` on x86-64, and does nothing elsewhere. Any address is safe.
#[inline]
pub fn prefetch<T>(start: *const T, len: usize) {
    for at in (0..len).step_by(LINE_BYTES) {
        let _line = start.cast::<i8>().wrapping_add(at);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every such CPU has SSE, and a prefetch cannot fault.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line)
        }
    }
}

/// Fetches the cache line at `address` for writing on x86-64, and does nothing elsewhere. Any address is safe.
#[inline]
pub fn prefetch_for_write<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and CPUs without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly))
    }
}
