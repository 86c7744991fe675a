//! Extracts from a pod what the policy needs to know.

use crate::objects::{ATTEMPT, DRAINING, GENERATION, INDEX, MEMBER};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

/// A deleted pod that still exists this long after its grace period is taken to be on an
/// unreachable node.
const OVERDUE: SignedDuration = SignedDuration::from_secs(5);
/// So is a pod that its node has not taken up after this long. Kubernetes goes on placing pods on a
/// dead node for 50 s, and would leave them there for 5 minutes.
const STRANDED: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum PodState {
    /// Has the reason, if something keeps the pod from starting.
    Starting(Option<String>),
    #[default]
    Running,
    /// Every rank has exited with 0.
    Succeeded,
    /// Has a phrase to put after the pod's name, such as "exited with 1".
    Failed(String),
}

#[derive(Clone, Debug, Default)]
pub struct ObservedPod {
    pub name: String,
    /// `None` for the coordinator.
    pub index: Option<u32>,
    pub attempt: u32,
    /// A coordinator's generation.
    pub generation: u32,
    pub created: Timestamp,
    pub state: PodState,
    /// Whether all of the pod's containers have stopped for good.
    pub has_stopped: bool,
    pub is_deleted: bool,
    /// Whether the pod is deleted, and has outlasted its grace period by more than [`OVERDUE`].
    pub is_overdue: bool,
    /// Whether Kubernetes has stopped hearing from the pod's node.
    pub is_on_lost_node: bool,
    /// Whether the pod has waited longer than [`STRANDED`] for its node.
    pub is_stranded: bool,
    /// Whether the pod has the member label, and so counts towards an elastic job's disruption
    /// budget.
    pub is_marked_member: bool,
    /// When its members were told to leave.
    pub draining_since: Option<Timestamp>,
}

impl ObservedPod {
    pub fn new(pod: &Pod, ranks_per_pod: u32, now: Timestamp) -> Self {
        let number = |label| pod.labels().get(label).and_then(|value| value.parse().ok());
        let status = pod.status.clone().unwrap_or_default();
        let ranks: Vec<_> = (pod.spec.iter().flat_map(|spec| &spec.containers))
            .take(ranks_per_pod as usize)
            .map(|rank| {
                status.container_statuses.iter().flatten().find(|own| own.name == rank.name)
            })
            .collect();
        let deadline = pod.metadata.deletion_timestamp.as_ref();
        let condition = |kind: &str, value: &str| {
            status.conditions.iter().flatten().find(|own| own.type_ == kind && own.status == value)
        };
        let scheduled_at = condition("PodScheduled", "True")
            .and_then(|scheduled| scheduled.last_transition_time.as_ref());
        Self {
            name: pod.name_any(),
            index: number(INDEX),
            attempt: number(ATTEMPT).unwrap_or_default(),
            generation: number(GENERATION).unwrap_or_default(),
            created: pod.creation_timestamp().map_or(now, |time| time.0),
            state: state(&status, &ranks),
            has_stopped: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
            is_deleted: deadline.is_some(),
            is_overdue: deadline.is_some_and(|deadline| now.duration_since(deadline.0) > OVERDUE),
            // The kubelet gives a reason whenever it clears `Ready`. The node controller gives none,
            // or one about the node.
            is_on_lost_node: condition("Ready", "False").is_some_and(|ready| {
                ready.reason.as_ref().is_none_or(|reason| reason == "NodeNotReady")
            }),
            is_stranded: status.start_time.is_none()
                && scheduled_at.is_some_and(|at| now.duration_since(at.0) > STRANDED),
            is_marked_member: pod.labels().contains_key(MEMBER),
            draining_since: pod.annotations().get(DRAINING).and_then(|time| time.parse().ok()),
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, PodState::Succeeded | PodState::Failed(_))
    }

    /// Whether the pod may be running, on a node that does not answer.
    pub fn is_out_of_reach(&self) -> bool {
        !self.has_stopped && (self.is_on_lost_node || self.is_overdue || self.is_stranded)
    }

    /// Whether the member `name` runs in this pod. A member is named `POD`, or `POD/LOCAL_RANK` if
    /// the pod has several.
    pub fn has_member(&self, name: &str) -> bool {
        name.split('/').next() == Some(&self.name)
    }
}

fn state(pod: &PodStatus, ranks: &[Option<&ContainerStatus>]) -> PodState {
    let states = || ranks.iter().map(|rank| rank.and_then(|rank| rank.state.as_ref()));
    let has_failed = pod.phase.as_deref() == Some("Failed");
    let inits = pod.init_container_statuses.iter().flatten();
    let exits = (ranks.iter().copied().flatten().chain(inits.clone().filter(|_| has_failed)))
        .filter_map(|container| Some((container, container.state.as_ref()?.terminated.as_ref()?)));
    let first =
        exits.filter(|(_, exit)| exit.exit_code != 0).min_by_key(|(_, exit)| &exit.finished_at);
    // Check the pod's own failure first: a program that the kubelet stops may exit with 0.
    if let Some(reason) = pod.reason.as_ref().filter(|_| has_failed) {
        PodState::Failed(format!("has failed: {}", explain(reason, &pod.message)))
    } else if states().all(|state| {
        state.and_then(|state| state.terminated.as_ref()).is_some_and(|exit| exit.exit_code == 0)
    }) {
        PodState::Succeeded
    } else if let Some((container, exit)) = first {
        let mut how = format!("exited with {}", exit.exit_code);
        if let Some(reason) = exit.reason.as_ref().filter(|&reason| reason != "Error") {
            how += &format!(" ({reason})");
        }
        if inits.clone().any(|init| init.name == container.name) {
            how += &format!(" in the init container {}", container.name);
        }
        PodState::Failed(explain(&how, &exit.message))
    } else if has_failed {
        PodState::Failed("has failed".into())
    } else if states().all(|state| state.is_some_and(|state| state.waiting.is_none())) {
        PodState::Running
    } else {
        let waits = inits.chain(ranks.iter().copied().flatten()).filter_map(|container| {
            let wait = container.state.as_ref()?.waiting.as_ref()?;
            // The log of a container that keeps crashing says more than the kubelet does.
            let crash = container.last_state.as_ref().and_then(|last| last.terminated.as_ref());
            let log = crash.map(|exit| &exit.message).filter(|log| log.is_some());
            Some((&wait.reason, log.unwrap_or(&wait.message)))
        });
        let unscheduled = (pod.conditions.iter().flatten())
            .filter(|condition| condition.type_ == "PodScheduled" && condition.status == "False")
            .map(|condition| (&condition.reason, &condition.message));
        let mut causes = waits.chain(unscheduled);
        PodState::Starting(causes.find_map(|(reason, message)| {
            message.as_ref().and(reason.as_ref()).map(|reason| explain(reason, message))
        }))
    }
}

/// Adds the last line of `message` to `reason`. A container's message is the end of its log, and
/// the last line usually gives the cause.
fn explain(reason: &str, message: &Option<String>) -> String {
    let last = message.as_ref().and_then(|text| text.lines().rfind(|line| !line.trim().is_empty()));
    last.map_or_else(|| reason.into(), |line| format!("{reason}: {}", line.trim()))
}
