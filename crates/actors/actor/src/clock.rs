//! The clock that measures how long other processes have been silent.

use std::time::{Duration, Instant};

/// A longer gap between readings means that this process was not running.
const LONGEST_GAP: Duration = Duration::from_millis(150);

/// Counts only the time in which this process ran. So a job that was suspended as a whole does not
/// wake up to find all its members silent. Read it at least every [`Clock::TICK`].
#[derive(Debug)]
pub struct Clock {
    read_at: Instant,
    elapsed: Duration,
    /// The length of the last gap of half a second or more, and the running time when it ended.
    suspended: Option<(Duration, Duration)>,
}

impl Clock {
    /// How often an actor checks its deadlines.
    pub const TICK: Duration = Duration::from_millis(50);

    /// How long this process has run since the clock was created.
    pub fn now(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.read_at, Instant::now());
        let gap = self.read_at - before;
        self.elapsed += gap.min(LONGEST_GAP);
        if gap >= Duration::from_millis(500) {
            self.suspended = Some((gap, self.elapsed));
        }
        self.elapsed
    }

    /// How long this process was suspended for, if it woke up within the last second.
    pub fn just_suspended(&self) -> Option<Duration> {
        self.suspended
            .filter(|&(_, woke)| self.elapsed - woke < Duration::from_secs(1))
            .map(|(gap, _)| gap)
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self { read_at: Instant::now(), elapsed: Duration::ZERO, suspended: None }
    }
}
