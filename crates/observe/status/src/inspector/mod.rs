//! What a rank shows of itself: its report over gRPC, a verdict in its log when a call stalls, its
//! flight record, and its metrics.

mod metrics;
mod report;
mod service;
mod sigterm;
mod stall;

pub use metrics::serve_metrics;
pub use service::{provide_stacks, service};

use crate::{Flight, JobFile, Posted, STALLED_SECONDS};
use allrail_actor::PendingCalls;
use allrail_plane::DataPlane;
use allrail_types::Error;
use parking_lot::Mutex;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How many of its last calls a flight record has.
const RECORDED_CALLS: usize = 1024;
/// A failure this soon after SIGTERM is taken for its consequence.
const AFTERMATH: Duration = Duration::from_secs(60);

/// What an inspector is made from.
pub struct InspectorConfig {
    /// Its rank.
    pub rank: u32,
    /// The number of ranks.
    pub world_size: u32,
    /// Its pod or host.
    pub host: String,
    /// Whether it writes a job file and flight records.
    pub writes: bool,
    /// Where the records go, if not to the default folder.
    pub folder: Option<PathBuf>,
    /// Writes a line of the log without blocking.
    pub say: fn(String),
}

/// Knows one rank's parts, and needs none of its actors.
pub struct Inspector {
    config: InspectorConfig,
    plane: Arc<DataPlane>,
    /// Of the barrier and the membership actor.
    pending_calls: [PendingCalls; 2],
    /// The job, its epoch and its ranks' hosts, once it is admitted.
    view: Mutex<Option<(String, u32, Vec<String>)>>,
    /// What the first SIGTERM does in an elastic job, instead of ending the process.
    retire: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    ready: AtomicBool,
    /// The named barriers whose stalls have been logged.
    logged: Mutex<HashSet<(String, Option<String>, u64)>>,
    posted: Mutex<Option<Posted>>,
    /// It is held while a record is written.
    recorded: Mutex<Recorded>,
}

/// What the flight record has that a later one must not replace.
#[derive(Default)]
enum Recorded {
    #[default]
    Nothing,
    /// Calls that were stalled at SIGTERM, at this time.
    Stall(Instant),
    /// A failure, or else the rank has left.
    End,
}

impl Inspector {
    /// The inspector of the rank that has `plane` and `pending_calls`.
    pub fn new(
        config: InspectorConfig,
        plane: Arc<DataPlane>,
        pending_calls: [PendingCalls; 2],
    ) -> Arc<Self> {
        Arc::new(Self {
            config,
            plane,
            pending_calls,
            view: Default::default(),
            retire: Default::default(),
            ready: Default::default(),
            logged: Default::default(),
            posted: Default::default(),
            recorded: Default::default(),
        })
    }

    /// Has the next SIGTERM call `retire`, which must not block, and spare the process.
    pub fn retire_at_sigterm(self: &Arc<Self>, retire: impl FnOnce() + Send + 'static) {
        *self.retire.lock() = Some(Box::new(retire));
        sigterm::watch(Arc::downgrade(self));
    }

    /// The rank is in this epoch, so from now on it can be found, and leaves a record at SIGTERM.
    pub fn admitted(self: &Arc<Self>, epoch: u32, file: &JobFile) {
        let hosts = file.ranks.iter().map(|rank| rank.host.clone()).collect();
        *self.view.lock() = Some((file.job.clone(), epoch, hosts));
        if self.config.writes {
            sigterm::watch(Arc::downgrade(self));
            match file.post(self.config.rank) {
                // An earlier epoch's has the same path.
                Ok(posted) => self.posted.lock().replace(posted).into_iter().for_each(Posted::keep),
                Err(cause) => tracing::warn!(%cause, "`allrail status` will not find this rank"),
            }
        }
    }

    /// Start-up has ended.
    pub fn set_ready(&self) {
        self.ready.store(true, Relaxed);
    }

    /// The rank has left, and is not to be found or recorded any more.
    pub fn close(&self) {
        self.posted.lock().take();
        self.retire.lock().take();
        *self.recorded.lock() = Recorded::End;
    }

    /// Writes the flight record, unless that of a `failure` has been. It must come before the calls
    /// fail, so that they are in it as they stood.
    pub fn record(&self, failure: Option<&Error>) {
        let mut recorded = self.recorded.lock();
        let is_kept = match *recorded {
            Recorded::Nothing => false,
            Recorded::Stall(since) => since.elapsed() < AFTERMATH,
            Recorded::End => true,
        };
        let Some((_, _, hosts)) =
            self.view.lock().clone().filter(|_| self.config.writes && !is_kept)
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
        let flight = Flight::new(
            if failure.is_some() { "a failure" } else { "SIGTERM" },
            hosts,
            &self.plane.names,
            report,
        );
        if let Err(cause) = flight.save(self.config.folder.as_deref()) {
            (self.config.say)(format!(
                "{} cannot write its flight record: {cause}",
                self.plane.names.one(self.config.rank)
            ));
        }
    }
}

impl sigterm::OnSigterm for Inspector {
    fn retire(&self) -> bool {
        self.retire.lock().take().map(|retire| retire()).is_some()
    }

    fn write_record(&self) {
        self.record(None);
    }
}
