//! The job's round trip, which stretches every wait for an answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// How often a wait looks at the round trip again.
const STEP: Duration = Duration::from_millis(250);

/// The longest round trip that heartbeats have lately measured between a member and its coordinator.
/// It includes queues and busy processors. Clones share one value.
#[derive(Clone, Debug, Default)]
pub struct RoundTrip(Arc<AtomicU64>);

impl RoundTrip {
    /// No measurement counts for more.
    pub const LONGEST: Duration = Duration::from_secs(10);

    /// Zero until it is known.
    pub fn get(&self) -> Duration {
        Duration::from_micros(self.0.load(Relaxed))
    }

    /// Takes a new measurement.
    pub fn set(&self, time: Duration) {
        self.0.store(time.min(Self::LONGEST).as_micros() as u64, Relaxed);
    }

    /// A wait that suits an idle LAN, made to suit this job.
    pub fn stretch(&self, wait: Duration) -> Duration {
        allrail_types::stretch(wait, self.get())
    }

    /// Sleeps for the stretched `wait`. It follows a round trip that changes meanwhile, and does not
    /// count the time in which this process was not running.
    pub async fn sleep(&self, wait: Duration) {
        let mut slept = Duration::ZERO;
        while slept < self.stretch(wait) {
            let step = self.stretch(wait).saturating_sub(slept).min(STEP);
            tokio::time::sleep(step).await;
            slept += step;
        }
    }

    /// The result of `work`, unless a [`sleep`](Self::sleep) for `wait` ends first.
    pub async fn within<T>(&self, wait: Duration, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            () = self.sleep(wait) => None,
        }
    }
}
