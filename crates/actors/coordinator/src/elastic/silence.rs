//! Drops a silent member if the job can continue without it. Otherwise waiting costs nothing.

use super::durable::DurableMember;
use super::{ElasticState, Occupant};
use crate::heartbeats::Summary;
use allrail_actor::{SILENCE_WARNING, lost_to_silence, silence_limit};
use allrail_types::{Error, Member, Timeout};
use std::time::Duration;

/// Stands in for the start-up timeout of a member that has not reconnected since a restart.
const DEFAULT_STARTUP_TIMEOUT: Duration = Duration::from_secs(600);

impl ElasticState {
    fn timeout(&self) -> Duration {
        Duration::from_millis(self.durable.heartbeat_timeout_ms)
    }

    fn allowed_silence(&self, occupant: &Occupant) -> Duration {
        let timeout = Timeout { time: self.timeout(), is_explicit: occupant.has_explicit_timeout };
        silence_limit(timeout.at(occupant.liveness.round_trip))
    }

    /// Whether the job could continue with the processes that the coordinator hears, leaving out
    /// `without`. They must reach the minimum size, and have the job's state or checkpoints.
    pub(super) fn can_continue(&self, without: Option<Member>) -> bool {
        let is_there = |seat: &Member| {
            let occupant = self.occupants.get(seat).filter(|_| Some(*seat) != without);
            occupant.is_some_and(|occupant| {
                self.now - occupant.liveness.heard < self.allowed_silence(occupant) / 2
            })
        };
        let members = self.durable.members.iter().filter(|member| is_there(&member.seat));
        let count =
            members.clone().count() + self.queue.iter().filter(|seat| is_there(seat)).count();
        count + self.applicants.len() >= self.durable.min_size.max(1) as usize
            && self.has_state_with(members)
    }

    /// Whether the job has been able to continue for a whole heartbeat timeout. After an outage
    /// this gives all members time to return, so the first one back does not get the rest dropped.
    pub(super) fn is_stable(&self) -> bool {
        self.blocked_at.is_none_or(|at| self.now - at >= silence_limit(self.timeout()))
    }

    /// Counts a process that is refused for now as a member that the job could have.
    pub(super) fn note_applicant(&mut self, name: &str) {
        if self.applicants.len() < self.durable.max_size as usize
            || self.applicants.contains_key(name)
        {
            self.applicants.insert(name.into(), self.now);
        }
    }

    pub(super) fn watch_silence(&mut self) {
        let now = self.now;
        let timeout = self.timeout();
        self.applicants.retain(|_, asked| now - *asked < timeout / 2);
        if !self.durable.members.is_empty() && !self.can_continue(None) {
            self.blocked_at = Some(now);
        }
        self.end_takeover_if_due();
        while self.takeover.is_none()
            && let Some(error) = self
                .occupants
                .iter()
                .find_map(|(&seat, occupant)| self.silence_error(seat, occupant))
        {
            self.drop_members(&error);
        }
        let liveness = self.occupants.iter().map(|(&seat, occupant)| (seat, occupant.liveness));
        let before = std::mem::replace(&mut self.summary, Summary::of(liveness, now)).silent;
        let mut new = self.summary.silent.clone();
        new.retain(|seat| !before.contains(seat));
        if !new.is_empty() && !self.is_stable() {
            let who = self.names(&new).many(&new);
            self.log(format!("{who}: no heartbeat for {SILENCE_WARNING:?}; the job cannot go on without, and waits"));
        }
    }

    /// The names of the silent members, unless the job's state would be lost with them.
    pub(super) fn replaceable(&self) -> Vec<String> {
        let (silent, heard): (Vec<_>, Vec<_>) = (self.durable.members.iter())
            .partition(|member| self.summary.silent.contains(&member.seat));
        let keeps_state = self.has_state_with(heard.into_iter());
        silent.iter().filter(|_| keeps_state).map(|member| member.name.clone()).collect()
    }

    fn has_state_with<'a>(&self, mut members: impl Iterator<Item = &'a DurableMember>) -> bool {
        self.durable.step == 0
            || self.durable.has_checkpoints()
            || members.any(|member| member.holds_state)
    }

    pub(super) fn silence_error(&self, seat: Member, occupant: &Occupant) -> Option<Error> {
        let silence = self.now - occupant.liveness.heard;
        let startup_timeout = occupant.startup_timeout.unwrap_or(DEFAULT_STARTUP_TIMEOUT);
        if silence < self.allowed_silence(occupant) {
            None
        } else if occupant.since == 0 || self.durable.end.is_some() || self.can_drop(seat) {
            Some(lost_to_silence(&self.names(&[seat]), seat, "sent no heartbeat", self.timeout()))
        } else {
            let how = format_args!(
                "it has sent no heartbeat for {startup_timeout:?} (ALLRAIL_STARTUP_TIMEOUT)"
            );
            (silence >= startup_timeout).then(|| self.names(&[seat]).lost(seat, how))
        }
    }

    /// Whether this member may be dropped on the evidence of silence alone.
    pub(super) fn can_drop(&self, seat: Member) -> bool {
        self.is_stable() && self.can_continue(Some(seat))
    }
}
