//! The job's round trip, which stretches every wait for an answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// How often a wait reads the round trip again.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The longest round trip that heartbeats have recently measured between any member and the
/// coordinator. It includes time spent in queues and waiting for a processor. Clones share one
/// value.
#[derive(Clone, Debug, Default)]
pub struct RoundTrip(Arc<AtomicU64>);

impl RoundTrip {
    /// Measurements are capped at this.
    pub const LONGEST: Duration = Duration::from_secs(10);

    /// The round trip, or zero until it has been measured.
    pub fn get(&self) -> Duration {
        Duration::from_micros(self.0.load(Relaxed))
    }

    /// Stores a new measurement.
    pub fn set(&self, time: Duration) {
        self.0.store(time.min(Self::LONGEST).as_micros() as u64, Relaxed);
    }

    /// Lengthens a `wait` that suits an idle LAN, to suit this job's round trip.
    pub fn stretch(&self, wait: Duration) -> Duration {
        allrail_types::stretch(wait, self.get())
    }

    /// Sleeps for the stretched `wait`, adapting if the round trip changes meanwhile. Time in which
    /// this process was not running does not count.
    pub async fn sleep(&self, wait: Duration) {
        let mut slept = Duration::ZERO;
        while slept < self.stretch(wait) {
            let step = self.stretch(wait).saturating_sub(slept).min(CHECK_INTERVAL);
            tokio::time::sleep(step).await;
            slept += step;
        }
    }

    /// Runs `work` with a timeout, which passes like a [`sleep`](Self::sleep) for `wait`.
    pub async fn within<T>(&self, wait: Duration, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            () = self.sleep(wait) => None,
        }
    }
}
