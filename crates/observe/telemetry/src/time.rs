//! The clock of all records.

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on the system's monotonic clock, and never zero. The checked arithmetic of an
/// `Instant` would cost half as much again.
#[inline]
pub fn nanoseconds() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64 + 1
}
