//! Counts of all calls, which stay exact when their records are lost.

use crate::Record;

/// The upper bounds of the duration histogram's buckets, in nanoseconds. They run from 4 µs to 69
/// s, and each is four times the one before.
pub const BOUNDS: [u64; 13] = {
    let mut bounds = [0; _];
    let mut index = 0;
    while index < bounds.len() {
        bounds[index] = 4096 << (2 * index);
        index += 1;
    }
    bounds
};

/// Totals over the finished calls of one operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// The number of calls in each bucket of [`BOUNDS`]. The last entry counts longer calls.
    pub durations: [u64; BOUNDS.len() + 1],
    /// The calls' total duration.
    pub nanoseconds: u64,
    /// The part of that duration in which they waited for other ranks.
    pub waited: u64,
    /// The calls' total size.
    pub bytes: u64,
    /// The number of calls that failed.
    pub failed: u64,
}

impl Totals {
    #[inline]
    pub(crate) fn add(&mut self, record: &Record) {
        let took = record.ended.saturating_sub(record.started);
        let class = (u64::BITS - (took / BOUNDS[0]).leading_zeros()).div_ceil(2) as usize;
        self.durations[class.min(BOUNDS.len())] += 1;
        self.nanoseconds += took;
        self.waited += record.waited;
        self.bytes += record.bytes;
        self.failed += u64::from(record.failure.is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_falls_below_its_bound() {
        let mut totals = Totals::default();
        for took in BOUNDS.into_iter().flat_map(|bound| [bound - 1, bound]).chain([0, 1 << 50]) {
            totals.add(&Record { started: 5, ended: 5 + took, ..crate::tests::record(0) });
        }
        assert_eq!(totals.durations, [2; _]);
    }
}
