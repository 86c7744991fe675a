//! What a rank shows of itself: its report over gRPC, a verdict in its log when a call stalls, its
//! flight record, and its metrics.

mod metrics;
mod report;
mod service;
mod sigterm;
mod stall;

pub use metrics::serve_metrics;
pub use service::{provide_stacks, service};

use crate::{FlightRecord, JobFile, PublishedFile, STALLED_SECONDS};
use allrail_actor::PendingCalls;
use allrail_plane::DataPlane;
use allrail_types::Error;
use parking_lot::Mutex;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How many of a rank's latest calls its flight record holds.
const RECORDED_CALLS: usize = 1024;
/// A failure this soon after SIGTERM is assumed to be caused by it. So it does not replace a flight
/// record that shows a stall.
const SIGTERM_FAILURE_WINDOW: Duration = Duration::from_secs(60);

/// The settings of an [`Inspector`].
pub struct InspectorConfig {
    /// The rank that is inspected.
    pub rank: u32,
    /// The number of ranks.
    pub world_size: u32,
    /// The name of the rank's pod or host.
    pub host: String,
    /// Whether to write a job file and flight records.
    pub writes_files: bool,
    /// The folder for flight records, if not the default.
    pub folder: Option<PathBuf>,
    /// Writes a line of the log without blocking.
    pub log: fn(String),
}

/// Reports on one rank. It reads shared state directly, and so works even if the rank's actors are
/// stuck.
pub struct Inspector {
    config: InspectorConfig,
    data_plane: Arc<DataPlane>,
    /// The unfinished calls of the barrier actor and of the membership actor.
    pending_calls: [PendingCalls; 2],
    /// The job's id, its epoch and each rank's host, once this rank is admitted.
    view: Mutex<Option<(String, u32, Vec<String>)>>,
    /// What the first SIGTERM does in an elastic job, instead of ending the process.
    retire: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    ready: AtomicBool,
    /// The named barriers whose stalls have been logged.
    logged: Mutex<HashSet<(String, Option<String>, u64)>>,
    published: Mutex<Option<PublishedFile>>,
    /// What has been recorded so far. The lock is held while a record is written.
    recorded: Mutex<Recorded>,
}

/// What the last flight record shows, which decides whether a later one may replace it.
#[derive(Default)]
enum Recorded {
    #[default]
    Nothing,
    /// The record shows calls that were stalled when SIGTERM came, at this time.
    Stall(Instant),
    /// The record shows a failure, or the rank has left. No more records are written.
    End,
}

impl Inspector {
    /// The inspector of the rank that has `data_plane` and `pending_calls`.
    pub fn new(
        config: InspectorConfig,
        data_plane: Arc<DataPlane>,
        pending_calls: [PendingCalls; 2],
    ) -> Arc<Self> {
        Arc::new(Self {
            config,
            data_plane,
            pending_calls,
            view: Default::default(),
            retire: Default::default(),
            ready: Default::default(),
            logged: Default::default(),
            published: Default::default(),
            recorded: Default::default(),
        })
    }

    /// Makes the next SIGTERM call `retire` instead of ending the process. `retire` must not block.
    pub fn retire_at_sigterm(self: &Arc<Self>, retire: impl FnOnce() + Send + 'static) {
        *self.retire.lock() = Some(Box::new(retire));
        sigterm::register(Arc::downgrade(self));
    }

    /// Notes that the rank has been admitted to `epoch`. From then on `allrail status` can find the
    /// rank, and SIGTERM writes its flight record.
    pub fn admitted(self: &Arc<Self>, epoch: u32, file: &JobFile) {
        let hosts = file.ranks.iter().map(|rank| rank.host.clone()).collect();
        *self.view.lock() = Some((file.job.clone(), epoch, hosts));
        if self.config.writes_files {
            sigterm::register(Arc::downgrade(self));
            match file.publish(self.config.rank) {
                // An earlier epoch's file had the same path, so its guard must not remove it.
                Ok(new) => _ = self.published.lock().replace(new).map(PublishedFile::keep),
                Err(cause) => tracing::warn!(%cause, "`allrail status` will not find this rank"),
            }
        }
    }

    /// Notes that start-up has ended.
    pub fn set_ready(&self) {
        self.ready.store(true, Relaxed);
    }

    /// Notes that the rank has left. This removes its job file, and stops further flight records.
    pub fn close(&self) {
        self.published.lock().take();
        self.retire.lock().take();
        *self.recorded.lock() = Recorded::End;
    }

    /// Writes the flight record, unless an earlier one must be kept. Call this before the rank's
    /// calls fail, so that the record shows them as they were.
    pub fn record(&self, failure: Option<&Error>) {
        let mut recorded = self.recorded.lock();
        let is_kept = match *recorded {
            Recorded::Nothing => false,
            Recorded::Stall(since) => since.elapsed() < SIGTERM_FAILURE_WINDOW,
            Recorded::End => true,
        };
        let Some((_, _, hosts)) =
            self.view.lock().clone().filter(|_| self.config.writes_files && !is_kept)
        else {
            return;
        };
        let mut report = self.report(RECORDED_CALLS, false);
        if let Some(failure) = failure.filter(|_| report.failure.is_empty()) {
            report.set_failure(failure);
        }
        if failure.is_some() {
            *recorded = Recorded::End;
        } else if report.pending.iter().any(|call| call.seconds >= STALLED_SECONDS) {
            *recorded = Recorded::Stall(Instant::now());
        }
        let flight_record = FlightRecord::new(
            if failure.is_some() { "a failure" } else { "SIGTERM" },
            hosts,
            &self.data_plane.names,
            report,
        );
        if let Err(cause) = flight_record.save(self.config.folder.as_deref()) {
            (self.config.log)(format!(
                "{} cannot write its flight record: {cause}",
                self.data_plane.names.one(self.config.rank)
            ));
        }
    }
}

impl sigterm::OnSigterm for Inspector {
    fn retire(&self) -> bool {
        self.retire.lock().take().map(|retire| retire()).is_some()
    }

    fn write_flight_record(&self) {
        self.record(None);
    }
}
