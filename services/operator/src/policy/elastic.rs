//! The policy for an elastic job, whose pods are added, replaced and removed one at a time.

use super::{Decision, EXIT_GRACE, Facts, failure};
use crate::observe::{ObservedPod, PodState};
use crate::resource::Phase;
use allrail_proto::Roster;
use allrail_proto::fault::Kind;
use allrail_proto::roster::Phase as RosterPhase;
use k8s_openapi::jiff::Timestamp;
use std::collections::HashSet;

impl Decision {
    pub(super) fn decide_elastic(&mut self, facts: &Facts, workers: &[&ObservedPod]) {
        let (leaving, staying): (Vec<&ObservedPod>, Vec<&ObservedPod>) =
            workers.iter().filter(|pod| !pod.is_deleted).partition(|pod| {
                pod.draining_since.is_some() || pod.index >= Some(facts.spec.replicas)
            });
        let is_done = |pod: &&ObservedPod| pod.state == PodState::Succeeded;
        let is_active = |pod: &&ObservedPod| !pod.has_ended();
        match facts.roster.map(|roster| (roster.phase(), roster)) {
            Some((RosterPhase::Finished, roster)) => return self.finish(facts, roster, workers),
            Some((_, roster))
                if has_quit(roster)
                    && !staying.is_empty()
                    && staying.iter().all(is_done)
                    && !leaving.iter().any(is_active) =>
            {
                return self.end(facts, Phase::Succeeded);
            }
            Some((RosterPhase::Failed, roster)) => {
                let is_lost = |pod: &&ObservedPod| {
                    if has_quit(roster) { failure(pod) } else { loss(pod, roster) }.is_some()
                };
                if staying.is_empty() || staying.iter().any(is_lost) {
                    self.restart_or_fail(facts, &roster.fault.clone().unwrap_or_default().message);
                }
                return;
            }
            Some((phase, roster)) => {
                if roster.is_taking_over {
                    let message = "a new coordinator waits for the members to connect";
                    self.status.message.get_or_insert(message.into());
                }
                if phase == RosterPhase::Running {
                    self.status.phase = Phase::Running;
                } else if phase == RosterPhase::Waiting {
                    let message = format!("waiting for {} members", roster.min_size);
                    self.status.message.get_or_insert(message);
                }
                self.note_fault(roster);
                let exists = |name: &String| workers.iter().any(|pod| pod.name == *name);
                self.status.attempt.replaced.retain(exists);
                if !self.replace(facts, roster, &leaving, &staying) {
                    return self.end(facts, Phase::Failed);
                }
                self.drain(facts, roster, &leaving, &staying);
                let is_in = |pod| members(pod, roster).count() == facts.spec.ranks_per_pod as usize;
                let new = staying.iter().filter(|pod| !pod.is_marked_member && is_in(pod));
                self.mark_members.extend(new.map(|pod| pod.name.clone()));
            }
            None => {}
        }
        // Kubernetes would evict these only after minutes. As with an eviction, no restart is used.
        let is_replaceable = |pod: &ObservedPod| {
            let mut names = facts.roster.iter().flat_map(|roster| &roster.replaceable);
            pod.is_stranded || pod.is_on_lost_node && names.any(|name| pod.has_member(name))
        };
        for pod in staying.iter().filter(|pod| is_replaceable(pod)) {
            self.note_lost_node(pod);
            self.delete.push(pod.name.clone());
        }
        // A deleted pod keeps its index while it may still use its volume, so that two pods never
        // share one.
        let holds_volume = |pod: &ObservedPod| facts.spec.volume_claim.is_some() && !pod.is_overdue;
        let holders = workers.iter().filter(|pod| !pod.is_deleted || holds_volume(pod));
        let taken: HashSet<_> = holders.map(|pod| pod.index).collect();
        self.create
            .extend((0..facts.spec.replicas).map(Some).filter(|index| !taken.contains(index)));
    }

    /// Ends a job that has finished its steps. Only the pods that took the last step decide the
    /// result. A pod that came too late is refused by the coordinator, and does not count.
    fn finish(&mut self, facts: &Facts, roster: &Roster, workers: &[&ObservedPod]) {
        let finishers = || workers.iter().filter(|pod| members(pod, roster).next().is_some());
        self.status.phase = Phase::Running;
        if let Some(cause) = finishers().find_map(|pod| failure(pod)) {
            self.note_failure(&format!("after the last step, {cause}"));
            self.end(facts, Phase::Failed);
        } else if finishers().all(|pod| pod.has_ended() || pod.is_overdue) {
            self.end(facts, Phase::Succeeded);
        }
    }

    fn note_fault(&mut self, roster: &Roster) {
        let Some(fault) = &roster.fault else { return };
        if self.status.attempt.fault != super::clip(&fault.message) {
            self.status.attempt.fault = super::clip(&fault.message);
            self.note_failure(&fault.message);
        }
    }

    /// Deletes the lost pods if the restart budget allows, and returns whether the job can continue.
    fn replace(
        &mut self,
        facts: &Facts,
        roster: &Roster,
        leaving: &[&ObservedPod],
        staying: &[&ObservedPod],
    ) -> bool {
        let lost = Vec::from_iter(staying.iter().filter_map(|pod| Some((pod, loss(pod, roster)?))));
        let wanted = facts.spec.replicas * facts.spec.ranks_per_pod;
        if lost.is_empty() && roster.members.len() as u32 >= wanted {
            self.status.attempt.recovering_since = None;
        }
        let mut unreplaced = Vec::new();
        for (pod, cause) in lost {
            if !self.status.attempt.replaced.contains(&pod.name) {
                if !self.charge_for(facts, pod) {
                    unreplaced.push(cause);
                    continue;
                }
                self.status.attempt.replaced.push(pod.name.clone());
                self.status.last_failure = Some(super::clip(&cause));
                self.add_event(true, "Replacing", super::clip(&cause));
            }
            self.delete.push(pod.name.clone());
        }
        let Some(cause) = unreplaced.first() else { return true };
        // A pod that is due to be scaled away stays while it is needed in place of a lost pod.
        let can_stay =
            |pod: &&&ObservedPod| pod.draining_since.is_none() && loss(pod, roster).is_none();
        let spare = leaving.iter().filter(can_stay).count() as u32;
        let left = facts.spec.replicas.saturating_sub(unreplaced.len() as u32) + spare;
        self.status.last_failure = Some(super::clip(cause));
        self.status.message = Some("the restart budget is spent".into());
        left >= facts.spec.min_replicas
    }

    /// Spends a restart on a lost pod unless one covers it already, and returns whether it is covered.
    /// Pods that are lost together use one restart, as they would if the job failed as a whole. Their
    /// ends are seen one by one, so a restart covers all pods that it finds, until the job is whole.
    fn charge_for(&mut self, facts: &Facts, pod: &ObservedPod) -> bool {
        // A pod's time has whole seconds, and a replacement must never seem older.
        let is_older = |at: Timestamp| pod.created.as_second() < at.as_second();
        let since = self.status.attempt.recovering_since;
        if since == Some(facts.now) || since.is_some_and(is_older) {
            return true;
        }
        let is_paid = self.spend_restart(facts);
        if is_paid {
            self.status.attempt.recovering_since = Some(facts.now);
        }
        is_paid
    }

    /// Asks the members in `leaving` to leave the job, and deletes those pods once they have.
    fn drain(
        &mut self,
        facts: &Facts,
        roster: &Roster,
        leaving: &[&ObservedPod],
        staying: &[&ObservedPod],
    ) {
        // With too few members, the job could take no step in which to hand the state over.
        let staying_members = staying.iter().flat_map(|pod| members(pod, roster)).count();
        let can_spare = staying_members >= roster.min_size as usize;
        for pod in leaving {
            let names: Vec<_> = members(pod, roster).cloned().collect();
            let is_exiting =
                |since| !pod.has_ended() && facts.now.duration_since(since) <= EXIT_GRACE;
            if names.is_empty() {
                let is_due = !pod.draining_since.is_some_and(is_exiting);
                self.delete.extend(is_due.then(|| pod.name.clone()));
            } else if can_spare {
                if pod.draining_since.is_none() {
                    self.drain.push(pod.name.clone());
                    let note = format!("pod {} leaves after this step", pod.name);
                    self.add_event(false, "Draining", note);
                }
                self.retire.extend(names);
            } else {
                let message = format!("pod {} stays until enough others have joined", pod.name);
                self.status.message.get_or_insert(message);
            }
        }
    }
}

fn members<'a>(pod: &'a ObservedPod, roster: &'a Roster) -> impl Iterator<Item = &'a String> {
    roster.members.iter().filter(|name| pod.has_member(name))
}

/// Whether the program never joined, or left its loop of steps without being asked to.
fn has_quit(roster: &Roster) -> bool {
    roster.job == 0 || roster.fault.as_ref().is_some_and(|fault| fault.kind() == Kind::RankLeft)
}

/// Why the pod is lost, if it is. This uses the roster too, since Kubernetes reports a frozen pod,
/// or a pod on a dead node, as running.
fn loss(pod: &ObservedPod, roster: &Roster) -> Option<String> {
    let dropped = roster.lost.iter().find(|name| pod.has_member(name));
    let fault = roster.fault.as_ref().map(|fault| &fault.message);
    let words = dropped.map(|name| {
        let own = fault.filter(|message| message.contains(name)).cloned();
        own.unwrap_or_else(|| format!("the coordinator has dropped {name}"))
    });
    let has_left = pod.state == PodState::Succeeded && roster.job != 0;
    let exit = has_left.then(|| format!("pod {} exited with 0 before the job's end", pod.name));
    let all = Vec::from_iter(words.into_iter().chain(failure(pod)).chain(exit));
    (!all.is_empty()).then(|| all.join("; "))
}
