//! The manifests of the objects that a job owns.

mod names;
mod pods;
mod variables;

pub use names::*;
pub use pods::{Image, coordinator, worker};

use crate::resource::{CollectiveJob, VolumeClaim};
use kube::ResourceExt;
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

/// The PersistentVolumeClaim for the worker with `index`, if the job has such claims.
pub fn claim(job: &CollectiveJob, index: u32) -> Option<Value> {
    let VolumeClaim { spec, .. } = job.spec.volume_claim.as_ref()?;
    Some(json!({"metadata": metadata(job, &named(job, index)), "spec": spec}))
}

/// The ConfigMap in which an elastic job's coordinator keeps its state.
pub fn record(job: &CollectiveJob) -> Value {
    json!({"metadata": metadata(job, &named(job, RECORD))})
}

/// The ServiceAccount of that coordinator, its Role and their RoleBinding.
pub fn coordinator_rights(job: &CollectiveJob) -> [Value; 3] {
    let name = named(job, "coordinator");
    let metadata = metadata(job, &name);
    let rule = |group: &str, resource: &str, name: String, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "resourceNames": [name], "verbs": verbs});
    let rules = [
        rule("", "configmaps", named(job, RECORD), &["get", "patch"]),
        rule("allrail.dev", "collectivejobs", job.name_any(), &["get"]),
    ];
    [
        json!({"metadata": metadata}),
        json!({"metadata": metadata, "rules": rules}),
        json!({
            "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": job.namespace()}],
        }),
    ]
}
