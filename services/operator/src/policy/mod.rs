//! What to do about a job, given its pods and its coordinator's answer. It has no clock or client.
//!
//! The status is the operator's only memory, and is stored before anything else is done. So one that
//! is stopped at any point decides the same again, and pays for no failure twice.

mod elastic;
mod fixed;
#[cfg(test)]
mod tests;

use crate::observe::{Seen, State};
use crate::resource::{Attempt, Phase, Spec, Status};
use allrail_proto::Roster;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

/// How long pods that have no more part in a job get to end by themselves.
const LINGER: SignedDuration = SignedDuration::from_secs(30);
/// An event's note has at most 1 KiB.
const MAX_TEXT_BYTES: usize = 512;

pub struct Facts<'a> {
    pub spec: &'a Spec,
    pub pods: &'a [Seen],
    /// Asked for after the pods were listed, so it knows why any of them has ended. `None` if the
    /// coordinator did not answer, and empty if no rank has come to it.
    pub roster: Option<&'a Roster>,
    pub now: Timestamp,
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    pub status: Status,
    /// The pods to make, by index. `None` is the coordinator.
    pub create: Vec<Option<u32>>,
    pub delete: Vec<String>,
    /// The pods to mark as members.
    pub enlist: Vec<String>,
    /// The pods to mark as draining, and then the members to retire.
    pub drain: Vec<String>,
    pub retire: Vec<String>,
    pub events: Vec<Event>,
}

#[derive(Debug, PartialEq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: String,
    pub note: String,
}

pub fn decide(facts: &Facts, before: &Status) -> Decision {
    let mut decision = Decision { status: before.clone(), ..Decision::default() };
    decision.status.message = None;
    if !before.phase.is_final() {
        decision.steer(facts);
    }
    decision.sweep(facts);
    let is_active = |pod: &&Seen| pod.index.is_some() && !pod.is_deleted && !pod.has_ended();
    decision.status.replicas = facts.pods.iter().filter(is_active).count() as u32;

    let Status { phase, members, epoch, .. } = decision.status;
    if epoch != before.epoch && epoch > 0 && !phase.is_final() {
        decision.tell(false, "MembersChanged", format!("epoch {epoch} has {members} members"));
    }
    if phase != before.phase {
        let note = format!("the phase was {:?}", before.phase);
        let cause = decision.status.last_failure.clone().filter(|_| phase == Phase::Failed);
        decision.tell(cause.is_some(), &format!("{phase:?}"), cause.unwrap_or(note));
    }
    decision
}

impl Decision {
    fn steer(&mut self, facts: &Facts) {
        let Facts { spec, pods, roster, .. } = *facts;
        let Attempt { number, size, .. } = self.status.attempt;
        if spec.suspend {
            return self.begin_anew(Phase::Suspended);
        }
        if self.status.phase == Phase::Suspended {
            self.status.phase = Phase::Pending;
        }
        if pods.iter().any(|pod| pod.attempt != number && !pod.is_overdue) {
            return;
        }
        if size == 0 {
            self.status.attempt.size = spec.replicas;
        }
        if let Some(roster) = roster {
            self.status.members = roster.members.len() as u32;
            self.status.epoch = roster.epoch;
        }
        let current = || pods.iter().filter(|pod| pod.attempt == number);
        match current().find(|pod| pod.index.is_none()) {
            None => self.create.push(None),
            Some(pod) if pod.is_over && !pod.is_deleted => self.delete.push(pod.name.clone()),
            Some(_) => {}
        }
        self.status.message = current().find_map(|pod| match &pod.state {
            State::Starting(Some(reason)) => Some(clip(&format!("pod {}: {reason}", pod.name))),
            _ => None,
        });
        let workers: Vec<_> = current().filter(|pod| pod.index.is_some()).collect();
        if spec.elastic {
            self.steer_elastic(facts, &workers);
        } else {
            self.steer_fixed(facts, &workers);
        }
    }

    /// Deletes the pods of earlier attempts, and what a finished job has left running.
    fn sweep(&mut self, facts: &Facts) {
        let Status { attempt, completion_time, .. } = &self.status;
        let has_lingered =
            completion_time.is_some_and(|end| facts.now.duration_since(end) > LINGER);
        let is_doomed = |pod: &Seen| pod.attempt != attempt.number || has_lingered && !pod.is_over;
        // Members need their coordinator in order to leave.
        let is_needed = |coordinator: &Seen| {
            let mut workers = facts.pods.iter().filter(|pod| pod.index.is_some());
            workers.any(|pod| pod.attempt == coordinator.attempt && !pod.is_over && !pod.is_overdue)
        };
        let doomed = facts.pods.iter().filter(|pod| match pod.index {
            Some(_) => is_doomed(pod),
            None => (is_doomed(pod) || completion_time.is_some()) && !is_needed(pod),
        });
        self.delete.extend(doomed.filter(|pod| !pod.is_deleted).map(|pod| pod.name.clone()));
    }

    /// Gives up the current attempt, if it has begun.
    fn begin_anew(&mut self, phase: Phase) {
        let status = &mut self.status;
        let number = status.attempt.number.saturating_add(u32::from(status.attempt.size > 0));
        status.attempt = Attempt { number, ..Attempt::default() };
        status.phase = phase;
        status.members = 0;
        status.epoch = 0;
        status.message = None;
        self.create.clear();
    }

    fn end(&mut self, facts: &Facts, phase: Phase) {
        let status = &mut self.status;
        status.phase = phase;
        status.completion_time = Some(facts.now);
        status.members = 0;
        status.message = None;
        self.create.clear();
    }

    /// The job has failed as a whole.
    fn restart_or_fail(&mut self, facts: &Facts, cause: &str) {
        self.note_failure(cause);
        if self.spend(facts) {
            self.begin_anew(Phase::Restarting);
        } else {
            self.end(facts, Phase::Failed);
        }
    }

    fn spend(&mut self, facts: &Facts) -> bool {
        let can = self.status.restarts < facts.spec.restart_budget;
        self.status.restarts += u32::from(can);
        can
    }

    fn note_failure(&mut self, cause: &str) {
        self.status.last_failure = Some(clip(cause));
        self.tell(true, "Failure", clip(cause));
    }

    fn tell(&mut self, is_warning: bool, reason: &str, note: String) {
        self.events.push(Event { is_warning, reason: reason.into(), note });
    }
}

/// Why a pod has failed, if it has.
fn failure(pod: &Seen) -> Option<String> {
    match &pod.state {
        State::Failed(how) => Some(format!("pod {} {how}", pod.name)),
        _ => None,
    }
}

/// One line of bounded length.
pub fn clip(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].replace(char::is_control, " ")
}
