//! The objects that a job owns, as they are applied.

mod pods;

pub use pods::{coordinator, worker};

use crate::resource::{CollectiveJob, VolumeClaim};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

pub const JOB: &str = "allrail.dev/job";
pub const ROLE: &str = "allrail.dev/role";
pub const INDEX: &str = "allrail.dev/index";
pub const ATTEMPT: &str = "allrail.dev/attempt";
pub const MEMBER: &str = "allrail.dev/member";
pub const DRAINING: &str = "allrail.dev/draining-since";

pub const COORDINATOR_PORT: u16 = 29600;
/// The key of the token in its Secret.
pub const TOKEN: &str = "token";

pub fn selector(job: &CollectiveJob) -> String {
    format!("{JOB}={},{ROLE}=worker", job.name_any())
}

/// The name of one of the job's objects.
pub fn named(job: &CollectiveJob, part: impl std::fmt::Display) -> String {
    format!("{}-{part}", job.name_any())
}

fn labels(job: &CollectiveJob, role: &str) -> Value {
    json!({JOB: job.name_any(), ROLE: role})
}

fn metadata(job: &CollectiveJob, name: &str) -> Value {
    json!({
        "name": name,
        "labels": {JOB: job.name_any(), "app.kubernetes.io/managed-by": crate::NAME},
        "ownerReferences": [job.controller_owner_ref(&())],
    })
}

/// It has an address of its own, which stays when the coordinator's pod is replaced.
pub fn coordinator_service(job: &CollectiveJob) -> Value {
    json!({
        "metadata": metadata(job, &named(job, "coordinator")),
        "spec": {
            "selector": labels(job, "coordinator"),
            "ports": [{"name": "grpc", "port": COORDINATOR_PORT, "protocol": "TCP"}],
        },
    })
}

/// It gives each worker a name in DNS, which `MASTER_ADDR` needs.
pub fn worker_service(job: &CollectiveJob) -> Value {
    json!({
        "metadata": metadata(job, &named(job, "workers")),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": true,
            "selector": labels(job, "worker"),
        },
    })
}

pub fn secret(job: &CollectiveJob, token: &str) -> Value {
    json!({
        "metadata": metadata(job, &named(job, TOKEN)),
        "immutable": true,
        "stringData": {TOKEN: token},
    })
}

/// No worker of a fixed job can be spared. In an elastic one, a pod that has yet to join does not count,
/// or a drain could evict all that have the state.
pub fn disruption_budget(job: &CollectiveJob) -> Value {
    let mut needed = job.spec.replicas;
    let mut counted = labels(job, "worker");
    if job.spec.elastic {
        needed = job.spec.min_replicas;
        counted[MEMBER] = json!("true");
    }
    json!({
        "metadata": metadata(job, &named(job, "workers")),
        "spec": {"minAvailable": needed, "selector": {"matchLabels": counted}},
    })
}

/// The claim of the worker with this index or of the coordinator, if that has one.
pub fn claim(job: &CollectiveJob, index: Option<u32>) -> Option<Value> {
    let (name, spec) = match (index, &job.spec.volume_claim) {
        (Some(index), Some(VolumeClaim { spec, .. })) => (named(job, index), spec.clone()),
        (None, _) if job.spec.elastic => {
            let spec = json!({
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "1Gi"}},
                "storageClassName": job.spec.coordinator_storage_class,
            });
            (named(job, "coordinator"), spec)
        }
        _ => return None,
    };
    Some(json!({"metadata": metadata(job, &name), "spec": spec}))
}
