//! The parts of Kueue's `Workload` that the operator reads and writes.

use k8s_openapi::api::core::v1::Toleration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::CustomResource;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;

#[derive(Clone, Debug, CustomResource, Serialize, Deserialize)]
#[kube(
    group = "kueue.x-k8s.io",
    version = "v1beta2",
    kind = "Workload",
    namespaced,
    status = "WorkloadStatus",
    schema = "disabled"
)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadSpec {
    pub pod_sets: Vec<PodSet>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodSet {
    pub name: String,
    pub count: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadStatus {
    pub conditions: Vec<Condition>,
    pub admission: Admission,
    pub admission_checks: Vec<AdmissionCheck>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Admission {
    pub pod_set_assignments: Vec<Assignment>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignment {
    pub name: String,
    /// The ResourceFlavor for each resource.
    pub flavors: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AdmissionCheck {
    pub pod_set_updates: Vec<Placement>,
}

/// What an admission check or a ResourceFlavor adds to the pods of one set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Placement {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    #[serde(alias = "nodeLabels")]
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
}

impl Workload {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == kind)
    }

    pub fn true_condition(&self, kind: &str) -> Option<&Condition> {
        self.condition(kind).filter(|condition| condition.status == "True")
    }

    /// All conditions, after these changes. Each has a type, a value and a reason.
    pub fn conditions_with(&self, changes: &[(&str, bool, &str)], message: &str) -> Value {
        let mut all = self.status.clone().unwrap_or_default().conditions;
        all.retain(|old| changes.iter().all(|change| change.0 != old.type_));
        all.extend(changes.iter().map(|&(kind, is_true, reason)| Condition {
            type_: kind.into(),
            status: if is_true { "True" } else { "False" }.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: Time(Timestamp::now()),
            observed_generation: self.metadata.generation,
        }));
        serde_json::json!(all)
    }
}
