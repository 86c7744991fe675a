//! Timeouts that adapt unless the user has set them, and pauses between retries.

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use std::time::Duration;

/// A timeout, and whether the user set it. One that the user set is obeyed exactly. A default is
/// [stretched](stretch) on a slow network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout {
    /// The length, before any stretching.
    pub time: Duration,
    /// Whether the user set this timeout.
    pub is_explicit: bool,
}

impl Timeout {
    /// A timeout that the user set.
    pub const fn explicit(time: Duration) -> Self {
        Self { time, is_explicit: true }
    }

    /// A default timeout, which may be stretched.
    pub const fn by_default(time: Duration) -> Self {
        Self { time, is_explicit: false }
    }

    /// The timeout's length on a network with this `round_trip`.
    pub fn at(self, round_trip: Duration) -> Duration {
        if self.is_explicit { self.time } else { stretch(self.time, round_trip) }
    }
}

/// Lengthens a `wait` that suits an idle LAN, for a network with this `round_trip`. The extra time
/// allows for a new connection with TLS, a request, and a few lost packets.
pub fn stretch(wait: Duration, round_trip: Duration) -> Duration {
    wait.saturating_add(round_trip.saturating_mul(8))
}

/// The pauses between retries, which double up to a maximum.
#[derive(Debug)]
pub struct Backoff(ExponentialBackoff);

impl Backoff {
    /// Pauses that grow from `first` to `longest`.
    pub fn new(first: Duration, longest: Duration) -> Self {
        let pauses = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
        Self(pauses.without_max_times().build())
    }

    /// The next pause.
    pub fn pause(&mut self) -> Duration {
        self.0.next().expect("the pauses never end")
    }
}
