//! The clock of all records.

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on the system's monotonic clock, and never zero. The checked arithmetic of an
/// `Instant` would cost half as much again.
#[inline]
pub fn nanoseconds() -> u64 {
    read(ClockId::Monotonic)
}

/// The same clock as it stood at the kernel's last tick, a few milliseconds ago at most. It is several
/// times cheaper to read.
#[inline]
pub fn coarse_nanoseconds() -> u64 {
    read(ClockId::MonotonicCoarse)
}

#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64 + 1
}
