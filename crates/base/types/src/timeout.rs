//! Timeouts that adapt unless the user has set them.

use std::time::Duration;

/// A timeout, and whether the user chose it. One that was chosen is obeyed exactly. A default is
/// stretched on a slow network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout {
    /// Its length, before any stretching.
    pub time: Duration,
    /// Whether the user chose it.
    pub is_explicit: bool,
}

impl Timeout {
    /// One that the user has chosen.
    pub const fn explicit(time: Duration) -> Self {
        Self { time, is_explicit: true }
    }

    /// One that may be stretched.
    pub const fn by_default(time: Duration) -> Self {
        Self { time, is_explicit: false }
    }

    /// Its length where a round trip takes `round_trip`.
    pub fn at(self, round_trip: Duration) -> Duration {
        if self.is_explicit { self.time } else { stretch(self.time, round_trip) }
    }
}

/// A wait that suits an idle LAN, made long enough for a network with this `round_trip`. That allows
/// for a new connection with TLS, a request, and a few lost packets.
pub fn stretch(wait: Duration, round_trip: Duration) -> Duration {
    wait.saturating_add(round_trip.saturating_mul(8))
}
