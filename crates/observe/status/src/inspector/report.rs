//! Puts a rank's report together.

use super::Inspector;
use crate::STALLED_SECONDS;
use allrail_proto::{Delay, FinishedCall, RankReport};
use allrail_telemetry::{Clock, Record, nanoseconds};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

/// Delays are summed over at most this many of the latest calls, and over at most `WINDOW_NS`.
const WINDOW_CALLS: usize = 1024;
const WINDOW_NS: u64 = 60_000_000_000;
/// A report lists the delays caused by at most this many ranks.
const MAX_DELAYS: usize = 8;
/// How many times a report waits for the engine's lock before the rank counts as blocked.
const ATTEMPTS: usize = 40;

fn unix(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Inspector {
    /// Builds a report with up to this many `finished` calls. With `logging`, the calls that are
    /// stalled are also marked as logged.
    pub(super) fn report(&self, finished: usize, logging: bool) -> RankReport {
        let (job, epoch) = self
            .view
            .lock()
            .as_ref()
            .map(|(job, epoch, _)| (job.clone(), *epoch))
            .unwrap_or_default();
        let mut report = RankReport {
            job,
            epoch,
            world_size: self.config.world_size,
            rank: self.config.rank,
            host: self.config.host.clone(),
            pid: std::process::id(),
            time: unix(SystemTime::now()),
            round_trip_seconds: self.data_plane.round_trip.get().as_secs_f64(),
            ready: self.ready.load(Relaxed),
            ..RankReport::default()
        };
        report.blocked = !(0..ATTEMPTS).any(|_| self.data_plane.fill_report(&mut report, logging));
        self.add_barriers(&mut report, logging);
        if finished > 0 {
            let records = self.data_plane.recorder().latest(finished.max(WINDOW_CALLS));
            let clock = Clock::now();
            report
                .finished
                .extend(records.iter().take(finished).map(|record| finished_call(record, &clock)));
            (report.delays, report.window_seconds) = delays(&records);
        }
        report
    }

    fn add_barriers(&self, report: &mut RankReport, logging: bool) {
        let mut logged = self.logged.lock();
        let before = std::mem::take(&mut *logged);
        for mut call in
            self.pending_calls.iter().flat_map(|pending_calls| pending_calls.lock().clone())
        {
            let key = (call.group.clone(), call.barrier.clone(), call.sequence);
            call.logged = before.contains(&key);
            logged.extend(
                (call.logged || (logging && call.seconds >= STALLED_SECONDS)).then_some(key),
            );
            report.pending.push(call);
        }
    }
}

fn finished_call(record: &Record, clock: &Clock) -> FinishedCall {
    FinishedCall {
        group: record.group.to_string(),
        sequence: record.sequence,
        operation: record.call.operation.to_string(),
        bytes: record.bytes,
        time: unix(clock.wall(record.ended)),
        seconds: record.ended.saturating_sub(record.started) as f64 / 1e9,
        waited_for: record.late,
        error: record.failure.map(|kind| format!("{kind:?}")).unwrap_or_default(),
    }
}

/// Sums how long recent collectives waited for each rank. Also returns the seconds that `records`
/// span. Messages do not count, since a receive may be meant to wait for ever.
fn delays(records: &[Record]) -> (Vec<Delay>, f64) {
    let now = nanoseconds();
    let mut sums = BTreeMap::<_, u64>::new();
    let mut since = now;
    for record in records.iter().take_while(|record| now - record.ended.min(now) < WINDOW_NS) {
        since = since.min(record.began);
        if let Some(late) = record.late.filter(|_| !record.call.operation.is_message()) {
            *sums.entry(late).or_default() += record.waited;
        }
    }
    let mut all: Vec<_> =
        sums.into_iter().map(|(rank, sum)| Delay { rank, seconds: sum as f64 / 1e9 }).collect();
    all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    all.truncate(MAX_DELAYS);
    (all, (now - since) as f64 / 1e9)
}
