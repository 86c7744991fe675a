//! Records stuck calls while they are still stuck, and logs one verdict for each stall.

use super::Inspector;
use crate::{JobSnapshot, gather};
use allrail_grpc::Peers;
use allrail_proto::{PendingCall, ReportRequest};
use std::sync::Arc;
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(500);

impl Inspector {
    /// Runs for ever, and logs a verdict when a call has waited for `limit`. `None` logs
    /// nothing.
    pub async fn watch_for_stalls(self: Arc<Self>, peers: Arc<Peers>, limit: Option<Duration>) {
        // Higher ranks wait longer, so that few ranks ever gather reports.
        let limit = limit.map(|limit| limit + PERIOD * (self.config.rank + 1).ilog2());
        loop {
            tokio::time::sleep(PERIOD).await;
            let oldest = self.data_plane.mark_stuck();
            let at_barrier =
                self.pending_calls.iter().any(|pending_calls| !pending_calls.lock().is_empty());
            if let Some(limit) = limit.filter(|&limit| oldest >= limit || at_barrier) {
                self.log_stall(&peers, limit).await;
            }
        }
    }

    async fn log_stall(&self, peers: &Peers, limit: Duration) -> Option<()> {
        let is_due = |call: &PendingCall| {
            !call.logged
                && call.seconds >= limit.as_secs_f64()
                && (call.awaited || call.tag.is_none())
        };
        let own = self.report(0, false).pending.into_iter().find(is_due)?;
        let reports = gather(peers, |_| Some(ReportRequest { stack: false, logging: true })).await;
        // Mark this rank's calls as logged, even if it could not reach itself.
        self.report(0, true);
        // If several ranks gather at once, only the first to reach the call's lowest rank logs.
        let is_same = |call: &&PendingCall| {
            (&call.group, call.sequence, &call.barrier, call.tag)
                == (&own.group, own.sequence, &own.barrier, own.tag)
        };
        reports
            .iter()
            .flatten()
            .find_map(|report| report.pending.iter().find(is_same))
            .filter(|call| !call.logged)?;
        let (job, _, hosts) = self.view.lock().clone()?;
        let names = self.data_plane.names.clone();
        let line =
            JobSnapshot { job, hosts, names, reports, recorded: None }.verdict().lines.join(". ");
        tracing::warn!("{line}");
        (self.config.log)(line);
        Some(())
    }
}
