//! The flight recorder.

use crate::{Caller, Part, Record, Totals};
use allrail_types::{GroupId, Operation};
use spin::Yield;
use spin::mutex::SpinMutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// The capacity of the ring for notable records, and of the ring for all others.
pub(crate) const CAPACITIES: [usize; 2] = [4096, 16_384];

/// How many records a reader copies each time it holds the lock.
const RECORDS_PER_LOCK: usize = 64;

/// The latest records. Notable ones have their own ring, so that a flood cannot push them out.
pub struct Recorder {
    /// Unlocking this takes no atomic operation, and never has a thread to wake.
    state: SpinMutex<State, Yield>,
    pub(crate) exported: AtomicBool,
    pub(crate) lost: AtomicU64,
}

struct State {
    rings: [Ring; 2],
    /// By operation.
    totals: [Totals; Operation::ALL.len() + 1],
}

struct Ring {
    /// Record `n` is at `n & mask`.
    records: Vec<Record>,
    mask: usize,
    pushed: u64,
}

impl Ring {
    fn newest_first(&self) -> impl Iterator<Item = &Record> {
        let (newer, older) = self.records.split_at(self.pushed as usize & self.mask);
        older.iter().chain(newer).rev().filter(|record| record.part == Part::Whole)
    }
}

impl Recorder {
    /// Makes an empty recorder. The rings' memory is reserved at once, and touched as they fill.
    pub fn new() -> Self {
        let rings = CAPACITIES.map(|len| Ring {
            records: Vec::with_capacity(len),
            mask: len - 1,
            pushed: 0,
        });
        Self {
            state: SpinMutex::new(State { rings, totals: Default::default() }),
            exported: Default::default(),
            lost: Default::default(),
        }
    }

    /// Adds a record, in place of the oldest if its ring is full.
    #[inline]
    pub fn push(&self, record: Record) {
        let mut state = self.state.lock();
        if record.part == Part::Whole {
            state.totals[record.call.operation as usize].add(&record);
        }
        let ring = &mut state.rings[usize::from(!record.is_notable())];
        match ring.records.get_mut(ring.pushed as usize & ring.mask) {
            Some(slot) => *slot = record,
            None => ring.records.push(record),
        }
        ring.pushed += 1;
        // Prefetch a later slot. The ring is larger than a core's cache, and unlocking waits for
        // the store of the record.
        let ahead = ring.records.as_ptr().wrapping_add((ring.pushed as usize + 2) & ring.mask);
        allrail_copy::prefetch(ahead, size_of::<Record>());
    }

    /// The record of this collective, if it is still held.
    pub fn find(&self, group: GroupId, sequence: u64) -> Option<Record> {
        let is_it = |r: &&Record| {
            r.group == group && r.sequence == sequence && !r.call.operation.is_message()
        };
        self.state.lock().rings.iter().flat_map(Ring::newest_first).find(is_it).copied()
    }

    /// The last `count` calls that have ended, newest first.
    pub fn latest(&self, count: usize) -> Vec<Record> {
        let state = self.state.lock();
        let mut all: Vec<_> =
            state.rings.iter().flat_map(|ring| ring.newest_first().take(count)).copied().collect();
        drop(state);
        all.sort_by_key(|record| std::cmp::Reverse(record.ended));
        all.truncate(count);
        all
    }

    /// The counts of each operation that has been made.
    pub fn totals(&self) -> Vec<(Operation, Totals)> {
        let totals = self.state.lock().totals;
        let all = Operation::ALL.iter().map(|&operation| (operation, totals[operation as usize]));
        all.filter(|(_, totals)| totals.durations.iter().any(|&count| count > 0)).collect()
    }

    /// How many spans were dropped because the collector was too slow or rejected them.
    pub fn lost_spans(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    /// Whether an exporter runs.
    #[inline]
    pub fn is_exported(&self) -> bool {
        self.exported.load(Ordering::Relaxed)
    }

    /// The calling thread's current span, or none unless an exporter runs.
    #[inline]
    pub fn caller(&self) -> Caller {
        if self.is_exported() { Caller::current() } else { Caller::default() }
    }

    /// The number of the oldest record that `ring` holds.
    pub(crate) fn oldest(&self, ring: usize) -> u64 {
        self.state.lock().rings[ring].pushed.saturating_sub(CAPACITIES[ring] as u64)
    }

    /// Fills `out` with up to `limit` consecutive records of `ring`, from number `from` or else the
    /// oldest that it still holds. Returns the number of the first.
    pub(crate) fn read(&self, ring: usize, from: u64, limit: usize, out: &mut Vec<Record>) -> u64 {
        out.clear();
        out.reserve(limit);
        let mut first = from;
        while out.len() < limit {
            let state = self.state.lock();
            let Ring { records, mask, pushed } = &state.rings[ring];
            let oldest = pushed.saturating_sub(CAPACITIES[ring] as u64);
            if out.is_empty() {
                first = first.max(oldest);
            }
            let next = first + out.len() as u64;
            if !(oldest..*pushed).contains(&next) {
                break;
            }
            let numbers = (next..*pushed).take(RECORDS_PER_LOCK.min(limit - out.len()));
            out.extend(numbers.map(|number| records[number as usize & mask]));
        }
        first
    }
}

impl Default for Recorder {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::record;

    const CAPACITY: usize = CAPACITIES[1];

    #[test]
    fn find_returns_the_newest_record_that_is_still_held() {
        let recorder = Recorder::new();
        assert!(recorder.find(GroupId::WORLD, 0).is_none());
        (0..CAPACITY as u64 + 10).for_each(|sequence| recorder.push(record(sequence)));
        recorder.push(Record { bytes: 1, ..record(500) });
        assert!(recorder.find(GroupId::WORLD, 10).is_none());
        assert!(recorder.find(GroupId::WORLD, 11).is_some());
        assert!(recorder.find(GroupId(1), 11).is_none());
        assert_eq!(recorder.find(GroupId::WORLD, 500).unwrap().bytes, 1);
    }

    #[test]
    fn a_reader_that_races_the_writer_gets_consecutive_records() {
        const COUNT: u64 = 20 * CAPACITY as u64;
        let recorder = Recorder::new();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..COUNT).for_each(|sequence| recorder.push(record(sequence))));
            let mut next = 0;
            let mut out = Vec::new();
            while next < COUNT {
                let first = recorder.read(1, next, 500, &mut out);
                assert!(first >= next);
                next = first + out.len() as u64;
                assert!(out.iter().map(|record| record.sequence).eq(first..next));
            }
        });
    }
}
