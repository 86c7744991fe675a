//! The policy for a fixed job, in which the failure of one pod restarts all.

use super::{Decision, Facts, failure, silent_node};
use crate::observe::{ObservedPod, PodState};
use crate::resource::Phase;
use std::collections::BTreeMap;

impl Decision {
    /// Decides from the state of the pods, since a program need not use the coordinator.
    pub(super) fn decide_fixed(&mut self, facts: &Facts, workers: &[&ObservedPod]) {
        let size = self.status.attempt.size;
        let launched = self.status.attempt.launched;
        let pods: BTreeMap<_, _> =
            workers.iter().filter_map(|&pod| Some((pod.index?, pod))).collect();
        let all = |test: fn(&ObservedPod) -> bool| {
            (0..size).all(|index| pods.get(&index).is_some_and(|pod| test(pod)))
        };
        // A deleted pod does not count: a program may exit with 0 when it is told to stop.
        if all(|pod| pod.state == PodState::Succeeded && !pod.is_deleted) {
            return self.end(facts, Phase::Succeeded);
        }
        if size != facts.spec.replicas {
            self.add_event(false, "Scaled", format!("from {size} to {} pods", facts.spec.replicas));
            return self.abandon_attempt(Phase::Restarting);
        }
        if let Some(pod) = workers.iter().find(|pod| pod.is_stranded) {
            self.note_lost_node(pod);
            return self.abandon_attempt(Phase::Restarting);
        }
        // The ranks may well be running. If they are not, the others fail, or Kubernetes evicts them.
        if let Some(pod) = workers.iter().find(|pod| pod.is_out_of_reach()) {
            self.status.message = Some(silent_node(pod));
        }
        let problem = |index: u32| match pods.get(&index) {
            Some(pod) if pod.is_deleted => Some(format!("pod {} was deleted", pod.name)),
            Some(pod) => failure(pod),
            None => launched.then(|| format!("the pod with index {index} is gone")),
        };
        if let Some(any) = (0..size).find_map(problem) {
            // Prefer the coordinator's cause. Other pods exit in response to the first failure, and
            // their exits may be seen first.
            let cause =
                facts.roster.and_then(|roster| roster.fault.as_ref()).map_or(any, |fault| {
                    let culprit = fault.ranks.first().map(|rank| rank / facts.spec.ranks_per_pod);
                    let named = |index| Some(format!("that is pod {}", pods.get(&index)?.name));
                    let detail = culprit.and_then(|index| problem(index).or_else(|| named(index)));
                    Vec::from_iter([fault.message.clone()].into_iter().chain(detail)).join("; ")
                });
            return self.restart_or_fail(facts, &cause);
        }
        self.create.extend((0..size).filter(|index| !pods.contains_key(index)).map(Some));
        self.status.attempt.launched = all(|_| true);
        if all(|pod| !matches!(pod.state, PodState::Starting(_))) {
            self.status.phase = Phase::Running;
        }
    }
}
