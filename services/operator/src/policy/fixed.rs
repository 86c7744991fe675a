//! A fixed job, whose pods all go when one does.

use super::{Decision, Facts, failure};
use crate::observe::{Seen, State};
use crate::resource::Phase;
use std::collections::BTreeMap;

impl Decision {
    /// It goes by the pods, since a program need not use the coordinator.
    pub(super) fn steer_fixed(&mut self, facts: &Facts, workers: &[&Seen]) {
        let size = self.status.attempt.size;
        let launched = self.status.attempt.launched;
        let pods: BTreeMap<_, _> =
            workers.iter().filter_map(|&pod| Some((pod.index?, pod))).collect();
        let all = |test: fn(&Seen) -> bool| {
            (0..size).all(|index| pods.get(&index).is_some_and(|pod| test(pod)))
        };
        // A program may well exit with 0 when it is told to stop.
        if all(|pod| pod.state == State::Succeeded && !pod.is_deleted) {
            return self.end(facts, Phase::Succeeded);
        }
        if size != facts.spec.replicas {
            self.tell(false, "Scaled", format!("from {size} to {} pods", facts.spec.replicas));
            return self.begin_anew(Phase::Restarting);
        }
        let trouble = |index: u32| match pods.get(&index) {
            Some(pod) if pod.is_deleted => Some(format!("pod {} was deleted", pod.name)),
            Some(pod) => failure(pod),
            None => launched.then(|| format!("the pod with index {index} is gone")),
        };
        if let Some(any) = (0..size).find_map(trouble) {
            // The others exit in response, and may be seen to do so first.
            let cause =
                facts.roster.and_then(|roster| roster.fault.as_ref()).map_or(any, |fault| {
                    let culprit = fault.ranks.first().map(|rank| rank / facts.spec.ranks_per_pod);
                    let named = |index| Some(format!("that is pod {}", pods.get(&index)?.name));
                    let detail = culprit.and_then(|index| trouble(index).or_else(|| named(index)));
                    Vec::from_iter([fault.message.clone()].into_iter().chain(detail)).join("; ")
                });
            return self.restart_or_fail(facts, &cause);
        }
        self.create.extend((0..size).filter(|index| !pods.contains_key(index)).map(Some));
        self.status.attempt.launched = all(|_| true);
        if all(|pod| !matches!(pod.state, State::Starting(_))) {
            self.status.phase = Phase::Running;
        }
    }
}
