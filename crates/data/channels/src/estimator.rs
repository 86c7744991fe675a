//! Tracks the frames in flight on one link, and estimates that link's speed.

use std::collections::VecDeque;
use std::time::Duration;

/// A shorter frame shows more of the link's latency than of its speed, so it is not timed.
pub const TIMED_BYTES: usize = 16 << 10;
/// The weight that earlier measurements keep after each timed frame.
const DECAY: f32 = 31.0 / 32.0;
/// A link that is too slow to get traffic is measured again after this long, so that one bad
/// measurement is soon corrected. The pause doubles each time, up to [`PAUSE_FACTOR`] times as long
/// as the measurement takes.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const PAUSE_FACTOR: f32 = 10.0;
/// A rate-limited link lets a burst through after a pause, so this many fast fillers in a row are ignored.
const BURST_FILLERS: u8 = 2;
/// The bytes that a new link may have in flight. The window grows only by what is delivered, since
/// a burst can pass a rate-limited link much faster than a steady stream.
const FIRST_WINDOW: u64 = 128 << 10;

struct InFlight {
    /// The frame's number, or `None` for a filler.
    number: Option<u64>,
    bytes: u32,
    timed: bool,
}

#[derive(Default)]
pub struct RateEstimator {
    in_flight: VecDeque<InFlight>,
    /// How many frames have been delivered. Wraps.
    delivered_frames: u32,
    frames_when_asked: u32,
    /// How many of the latest measurements in a row came from fillers.
    fillers: u8,
    /// How many fillers in a row were ignored for being too fast.
    ignored_fillers: u8,
    /// The bytes in flight.
    pub backlog: u64,
    delivered_bytes: u64,
    /// How many frames in flight are timed.
    timed: u32,
    /// When the timing of the oldest of them began. If none is in flight, when the last one arrived.
    since: Duration,
    /// Decaying sums of the bytes of timed frames, and of the seconds that they took.
    bytes: f32,
    seconds: f32,
}

impl RateEstimator {
    /// Records a frame as in flight. It is timed if `now` is given.
    #[inline]
    pub fn on_send(&mut self, number: Option<u64>, bytes: u64, now: Option<Duration>) {
        if let Some(now) = now {
            self.since = if self.timed == 0 { now } else { self.since };
            self.timed += 1;
        }
        self.backlog += bytes;
        self.in_flight.push_back(InFlight { number, bytes: bytes as u32, timed: now.is_some() });
    }

    /// Whether the oldest frame in flight is numbered below `acked`.
    #[inline]
    pub fn oldest_is_below(&self, acked: u64) -> bool {
        self.in_flight.front().and_then(|flight| flight.number).is_some_and(|number| number < acked)
    }

    /// Whether the oldest frame in flight is among the first `seen` that were sent on this link.
    #[inline]
    pub fn oldest_is_among(&self, seen: u32) -> bool {
        seen.wrapping_sub(self.delivered_frames) as i32 > 0 && !self.in_flight.is_empty()
    }

    /// Records the oldest frame in flight as delivered, and returns its number.
    #[inline]
    pub fn on_delivery(&mut self, clock: fn() -> Duration) -> Option<u64> {
        let InFlight { number, bytes, timed } = self.in_flight.pop_front()?;
        self.delivered_frames = self.delivered_frames.wrapping_add(1);
        self.backlog -= u64::from(bytes);
        self.delivered_bytes += u64::from(bytes);
        if timed {
            let now = clock();
            let is_filler = number.is_none();
            let seconds = (now - self.since).as_secs_f32();
            let is_faster = 1.25 * seconds * self.bytes < bytes as f32 * self.seconds;
            if is_filler && is_faster && self.ignored_fillers < BURST_FILLERS {
                self.ignored_fillers += 1;
            } else {
                self.ignored_fillers = 0;
                // A filler follows a pause, so earlier measurements are out of date.
                let decay = if is_filler { 0.0 } else { DECAY };
                self.fillers = if is_filler { self.fillers.saturating_add(1) } else { 0 };
                self.bytes = self.bytes * decay + bytes as f32;
                self.seconds = self.seconds * decay + seconds;
            }
            self.since = now;
            self.timed -= 1;
        }
        number
    }

    /// How many seconds `bytes` more would take to arrive, or `None` if the link has not been measured. Time
    /// without an answer raises the estimate, so a link that falls silent soon gets no more frames.
    pub fn estimate(&self, bytes: u64, now: Duration) -> Option<f32> {
        let waited = if self.timed > 0 { (now - self.since).as_secs_f32() } else { 0.0 };
        (self.bytes > 0.0)
            .then(|| (self.backlog + bytes) as f32 * (self.seconds + waited) / self.bytes)
    }

    /// How many bytes the link carries in `time`, at its recent speed.
    pub fn bytes_in(&self, time: Duration) -> u64 {
        (self.bytes / self.seconds * time.as_secs_f32()) as u64
    }

    /// Whether it is time to measure the link with a filler of `bytes`.
    pub fn is_stale(&self, bytes: u64, now: Duration) -> bool {
        let shortest = FIRST_PAUSE.as_secs_f32();
        let longest = shortest * f32::from(self.fillers.saturating_sub(1)).exp2();
        let has_paused = |takes: f32| {
            (now - self.since).as_secs_f32() >= (PAUSE_FACTOR * takes).min(longest).max(shortest)
        };
        self.timed == 0
            && (self.ignored_fillers > 0 || self.estimate(bytes, now).is_none_or(has_paused))
    }

    /// Whether a frame has been delivered since the last call of this method.
    pub fn has_delivered_since_asked(&mut self) -> bool {
        std::mem::replace(&mut self.frames_when_asked, self.delivered_frames)
            != self.delivered_frames
    }

    /// Whether a timed frame has been delivered, which shows that long packets get through.
    pub fn has_carried_data(&self) -> bool {
        self.bytes > 0.0
    }

    /// How many bytes the link may have in flight, going by what it has delivered.
    pub fn window(&self) -> u64 {
        FIRST_WINDOW + self.delivered_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_measurement_is_soon_repeated_and_a_slow_link_rests_longer_each_time() {
        const NOW: Duration = Duration::from_secs(2);
        let mut estimator = RateEstimator::default();
        let mut rest_after_a_filler = || {
            estimator.on_send(None, 1000, Some(NOW / 2));
            estimator.on_delivery(|| NOW);
            (1..)
                .map(|tenths| 100 * tenths + 1)
                .find(|&ms| estimator.is_stale(1000, NOW + Duration::from_millis(ms)))
        };
        let rests = [(); 8].map(|()| rest_after_a_filler().unwrap() - 1);
        assert_eq!(rests, [200, 400, 800, 1600, 3200, 6400, 10_000, 10_000]);
    }

    #[test]
    fn a_slow_link_is_taken_for_fast_only_after_three_fast_fillers() {
        const NOW: Duration = Duration::from_secs(2);
        let mut estimator = RateEstimator::default();
        let forecasts = [1000, 1, 1, 1000, 1, 1, 1].map(|ms| {
            estimator.on_send(None, 1000, Some(NOW - Duration::from_millis(ms)));
            estimator.on_delivery(|| NOW);
            (estimator.estimate(1000, NOW).unwrap() * 1000.0).round() as u32
        });
        assert_eq!(forecasts, [1000, 1000, 1000, 1000, 1000, 1000, 1]);
    }
}
