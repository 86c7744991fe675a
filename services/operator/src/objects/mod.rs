//! The manifests of the objects that a job owns.

mod names;
mod pods;

pub use names::*;
pub use pods::{coordinator, worker};

use crate::resource::{CollectiveJob, VolumeClaim};
use serde_json::{Value, json};

/// The coordinator's Service. Its address stays the same when the coordinator's pod is replaced.
pub fn coordinator_service(job: &CollectiveJob) -> Value {
    json!({
        "metadata": metadata(job, &named(job, "coordinator")),
        "spec": {
            "selector": labels(job, "coordinator"),
            "ports": [{"name": "grpc", "port": COORDINATOR_PORT, "protocol": "TCP"}],
        },
    })
}

/// A headless Service that gives each worker a DNS name, which `MASTER_ADDR` needs.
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

/// A fixed job needs all of its workers. An elastic job needs `minReplicas` pods that have joined.
/// If pods that have yet to join counted, a drain could evict all pods that hold the state.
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

/// The PersistentVolumeClaim for the worker with `index`, or for the coordinator if that is `None`.
/// Returns `None` if the pod needs no claim.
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
