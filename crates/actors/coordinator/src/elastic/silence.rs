//! Drops a silent member if the job can continue without it. Otherwise waiting costs nothing.

use super::{ElasticState, Tenant};
use crate::heartbeats::Summary;
use allrail_actor::{SILENCE_WARNING, lost_to_silence, silence_limit};
use allrail_types::{Error, Member, Ranks, Timeout};
use std::time::Duration;

/// Stands in for the start-up timeout of a member that has not reconnected since a restart.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(600);

impl ElasticState {
    fn timeout(&self) -> Duration {
        Duration::from_millis(self.ledger.heartbeat_timeout_ms)
    }

    fn limit(&self, tenant: &Tenant) -> Duration {
        let timeout = Timeout { time: self.timeout(), is_explicit: tenant.has_explicit_timeout };
        silence_limit(timeout.at(tenant.liveness.round_trip))
    }

    /// Whether the job could continue with the processes that the coordinator hears, leaving out
    /// `without`. They must reach the minimum size, and one must have the job's state.
    pub(super) fn can_go_on(&self, without: Option<Member>) -> bool {
        let is_there = |seat: &Member| {
            let tenant = self.tenants.get(seat).filter(|_| Some(*seat) != without);
            tenant.is_some_and(|tenant| self.now - tenant.liveness.heard < self.limit(tenant) / 2)
        };
        let mut members = self.ledger.members.iter().filter(|member| is_there(&member.seat));
        let count =
            members.clone().count() + self.queue.iter().filter(|seat| is_there(seat)).count();
        count + self.applicants.len() >= self.ledger.min_size.max(1) as usize
            && (self.ledger.step == 0 || members.any(|member| member.holds_state))
    }

    /// Whether the job has been able to continue for a whole heartbeat timeout. After an outage
    /// this gives all members time to return, so that the first one back does not get the rest
    /// dropped.
    pub(super) fn has_settled(&self) -> bool {
        self.stuck_at.is_none_or(|at| self.now - at >= silence_limit(self.timeout()))
    }

    /// Counts a process that is refused for now as a member that the job could have.
    pub(super) fn note_applicant(&mut self, name: &str) {
        if self.applicants.len() < self.ledger.max_size as usize
            || self.applicants.contains_key(name)
        {
            self.applicants.insert(name.into(), self.now);
        }
    }

    pub(super) fn watch_silence(&mut self) {
        let now = self.now;
        let timeout = self.timeout();
        self.applicants.retain(|_, asked| now - *asked < timeout / 2);
        if !self.ledger.members.is_empty() && !self.can_go_on(None) {
            self.stuck_at = Some(now);
        }
        while let Some(error) =
            self.tenants.iter().find_map(|(&seat, tenant)| self.verdict(seat, tenant))
        {
            self.drop_members(&error);
        }
        let liveness = self.tenants.iter().map(|(&seat, tenant)| (seat, tenant.liveness));
        let before = std::mem::replace(&mut self.summary, Summary::of(liveness, now)).silent;
        let mut new = self.summary.silent.clone();
        new.retain(|seat| !before.contains(seat));
        if !new.is_empty() && !self.has_settled() {
            let who = Ranks(&new);
            self.log(format!("{who}: no heartbeat for {SILENCE_WARNING:?}; the job cannot go on without, and waits"));
        }
    }

    fn verdict(&self, seat: Member, tenant: &Tenant) -> Option<Error> {
        let silence = self.now - tenant.liveness.heard;
        let patience = tenant.patience.unwrap_or(DEFAULT_PATIENCE);
        if silence < self.limit(tenant) {
            None
        } else if tenant.since == 0 || self.ledger.end.is_some() || self.is_spare(seat) {
            Some(lost_to_silence(seat, "sent no heartbeat", self.timeout()))
        } else {
            let how =
                format_args!("it has sent no heartbeat for {patience:?} (ALLRAIL_STARTUP_TIMEOUT)");
            (silence >= patience).then(|| Error::lost(seat, how))
        }
    }

    /// Whether this member may be dropped on the evidence of silence alone.
    pub(super) fn is_spare(&self, seat: Member) -> bool {
        self.has_settled() && self.can_go_on(Some(seat))
    }
}
