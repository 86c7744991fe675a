//! Decides what to do about a job, from its pods and its roster. The policy has no clock or client.
//!
//! The job's status is the operator's only state, and is stored before any action is taken. An
//! operator that is stopped at any point therefore makes the same decision when it restarts, and
//! never charges one failure to the restart budget twice.

mod elastic;
mod fixed;
#[cfg(test)]
mod tests;

use crate::observe::{ObservedPod, PodState};
use crate::resource::{Attempt, Phase, Spec, Status};
use allrail_proto::Roster;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

/// How long pods that a job has finished with get to exit by themselves.
const EXIT_GRACE: SignedDuration = SignedDuration::from_secs(30);
/// An event's note has at most 1 KiB.
const MAX_TEXT_BYTES: usize = 512;

/// The input of the policy.
pub struct Facts<'a> {
    pub spec: &'a Spec,
    pub pods: &'a [ObservedPod],
    /// The coordinator's roster. It is fetched after the pods are listed, so it knows why any of
    /// them has ended. `None` if the coordinator did not answer, and empty if no rank has joined.
    pub roster: Option<&'a Roster>,
    /// Why the job's queue does not let it run, if it does not.
    pub held_back: Option<&'a str>,
    pub now: Timestamp,
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    pub status: Status,
    /// The pods to create, by index. `None` is the coordinator.
    pub create: Vec<Option<u32>>,
    pub delete: Vec<String>,
    /// The pods to mark as members.
    pub mark_members: Vec<String>,
    /// The pods to mark as draining.
    pub drain: Vec<String>,
    /// The members to retire, after their pods are marked.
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
        decision.decide_unfinished(facts);
    }
    decision.delete_stale_pods(facts);
    let is_active = |pod: &&ObservedPod| pod.index.is_some() && !pod.is_deleted && !pod.has_ended();
    decision.status.replicas = facts.pods.iter().filter(is_active).count() as u32;

    let Status { phase, members, epoch, .. } = decision.status;
    if epoch != before.epoch && epoch > 0 && !phase.is_final() {
        decision.add_event(false, "MembersChanged", format!("epoch {epoch} has {members} members"));
    }
    if phase != before.phase {
        let note = format!("the phase was {:?}", before.phase);
        let cause = decision.status.last_failure.clone().filter(|_| phase == Phase::Failed);
        decision.add_event(cause.is_some(), &format!("{phase:?}"), cause.unwrap_or(note));
    }
    decision
}

impl Decision {
    fn decide_unfinished(&mut self, facts: &Facts) {
        let Facts { spec, pods, roster, .. } = *facts;
        let Attempt { number, size, .. } = self.status.attempt;
        if spec.suspend || facts.held_back.is_some() {
            self.abandon_attempt(Phase::Suspended);
            self.status.message = facts.held_back.filter(|_| !spec.suspend).map(clip);
            return;
        }
        if self.status.phase == Phase::Suspended {
            self.status.phase = Phase::Pending;
        }
        if let Some(old) = pods.iter().find(|pod| pod.attempt != number && !pod.is_overdue) {
            self.status.message = Some(format!("waiting for pod {} to stop", old.name));
            return;
        }
        if size == 0 {
            self.status.attempt.size = spec.replicas;
        }
        self.decide_coordinator(facts, size == 0);
        if let Some(roster) = roster {
            self.status.members = roster.members.len() as u32;
            self.status.epoch = roster.epoch;
        }
        let current = || pods.iter().filter(|pod| pod.attempt == number);
        self.status.message = current().find_map(|pod| match &pod.state {
            PodState::Starting(Some(reason)) if !pod.is_deleted => {
                Some(clip(&format!("pod {}: {reason}", pod.name)))
            }
            _ => None,
        });
        let workers: Vec<_> = current().filter(|pod| pod.index.is_some()).collect();
        if spec.elastic {
            self.decide_elastic(facts, &workers);
        } else {
            self.decide_fixed(facts, &workers);
        }
    }

    /// Keeps one coordinator running. One that is deleted, or whose node does not answer, is not
    /// waited for, since the next takes the job's record away from it.
    fn decide_coordinator(&mut self, facts: &Facts, is_new_attempt: bool) {
        let attempt = &mut self.status.attempt;
        let mut coordinators = facts.pods.iter().filter(|pod| pod.index.is_none());
        let latest = coordinators.find(|pod| pod.generation == attempt.generation);
        let is_gone =
            |pod: &ObservedPod| pod.is_deleted || pod.has_stopped || pod.is_out_of_reach();
        let needs_successor = is_new_attempt || latest.is_some_and(is_gone);
        attempt.generation += u32::from(needs_successor);
        if let Some(pod) = latest.filter(|pod| pod.is_out_of_reach()) {
            self.note_lost_node(pod);
        }
        if needs_successor || latest.is_none() {
            self.create.push(None);
        }
    }

    fn note_lost_node(&mut self, pod: &ObservedPod) {
        self.add_event(true, "Replacing", silent_node(pod));
    }

    /// Deletes the pods of earlier attempts and generations, and what a finished job has left running.
    fn delete_stale_pods(&mut self, facts: &Facts) {
        let Status { attempt, completion_time, .. } = &self.status;
        let grace_is_over =
            completion_time.is_some_and(|end| facts.now.duration_since(end) > EXIT_GRACE);
        let is_stale =
            |pod: &ObservedPod| pod.attempt != attempt.number || grace_is_over && !pod.has_stopped;
        // Members need their coordinator in order to leave.
        let is_needed = |coordinator: &ObservedPod| {
            let mut workers = facts.pods.iter().filter(|pod| pod.index.is_some());
            workers.any(|pod| {
                pod.attempt == coordinator.attempt && !pod.has_stopped && !pod.is_overdue
            })
        };
        let stale = facts.pods.iter().filter(|pod| match pod.index {
            Some(_) => is_stale(pod),
            None if pod.generation != attempt.generation => true,
            None => (is_stale(pod) || completion_time.is_some()) && !is_needed(pod),
        });
        self.delete.extend(stale.filter(|pod| !pod.is_deleted).map(|pod| pod.name.clone()));
    }

    /// Abandons the current attempt, if it has begun, and prepares the next.
    fn abandon_attempt(&mut self, phase: Phase) {
        let status = &mut self.status;
        let number = status.attempt.number.saturating_add(u32::from(status.attempt.size > 0));
        let generation = status.attempt.generation;
        status.attempt = Attempt { number, generation, ..Attempt::default() };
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

    /// Handles a failure of the whole job: restarts it if the budget allows, and otherwise fails
    /// it.
    fn restart_or_fail(&mut self, facts: &Facts, cause: &str) {
        self.note_failure(cause);
        if self.spend_restart(facts) {
            self.abandon_attempt(Phase::Restarting);
        } else {
            self.end(facts, Phase::Failed);
        }
    }

    /// Takes one restart from the budget. Returns false if none is left.
    fn spend_restart(&mut self, facts: &Facts) -> bool {
        let can = self.status.restarts < facts.spec.restart_budget;
        self.status.restarts += u32::from(can);
        can
    }

    fn note_failure(&mut self, cause: &str) {
        self.status.last_failure = Some(clip(cause));
        self.add_event(true, "Failure", clip(cause));
    }

    fn add_event(&mut self, is_warning: bool, reason: &str, note: String) {
        self.events.push(Event { is_warning, reason: reason.into(), note });
    }
}

fn silent_node(pod: &ObservedPod) -> String {
    format!("the node of pod {} does not answer", pod.name)
}

/// Why a pod has failed, if it has.
fn failure(pod: &ObservedPod) -> Option<String> {
    match &pod.state {
        PodState::Failed(how) => Some(format!("pod {} {how}", pod.name)),
        _ => None,
    }
}

/// Shortens `text` to [`MAX_TEXT_BYTES`], and replaces its control characters.
pub fn clip(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].replace(char::is_control, " ")
}
