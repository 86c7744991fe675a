//! Moves a waiting thread off a core that it shares with the peer that it waits for.
//!
//! Linux tends to put a woken thread on its waker's core. If neither then sleeps, it can take a second
//! to separate them. Meanwhile each call costs two time slices of spinning instead of a cache miss.

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// A yield that takes this long has let another thread run.
const SWITCHED: Duration = Duration::from_micros(30);
/// A shared core shows as a streak of such yields, with no more than this between them.
const STREAK_GAP: Duration = Duration::from_millis(1);
const STREAK_TO_MOVE: u32 = 3;

/// How many cores the ranks of this host have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CoreSupply {
    /// Fewer cores than ranks. A waiting rank yields instead of spinning.
    Crowded,
    /// One core for each rank.
    #[default]
    Even,
    /// Enough cores for the rails' actors to have threads of their own, or for workers.
    Spare,
}

thread_local! {
    /// How many yields in a row let another thread run, and when the last did.
    static STREAK: Cell<Option<(u32, Instant)>> = const { Cell::new(None) };
}

/// Yields, and moves to another of the thread's cores if this one is evidently shared.
pub fn yield_or_move() {
    let before = Instant::now();
    std::thread::yield_now();
    let after = Instant::now();
    let earlier = STREAK.take();
    if after - before < SWITCHED {
        return;
    }
    let streak =
        earlier.filter(|&(_, at)| before - at < STREAK_GAP).map_or(1, |(count, _)| count + 1);
    // The peer is counting too. A random bit from the clock makes it unlikely that both move at once.
    if streak >= STREAK_TO_MOVE && (after - before).subsec_nanos().count_ones().is_multiple_of(2) {
        leave_this_core();
    } else {
        STREAK.set(Some((streak, after)));
    }
}

/// Moves the thread to another of its allowed cores, and then restores its affinity.
fn leave_this_core() {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(sched_getcpu());
    if sched_setaffinity(None, &others).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}
