//! The names, labels and annotations of a job's objects.

use crate::common::NAME;
use crate::resource::CollectiveJob;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

pub const JOB: &str = "allrail.dev/job";
pub const ROLE: &str = "allrail.dev/role";
pub const INDEX: &str = "allrail.dev/index";
pub const ATTEMPT: &str = "allrail.dev/attempt";
pub const GENERATION: &str = "allrail.dev/generation";
pub const MEMBER: &str = "allrail.dev/member";
pub const DRAINING: &str = "allrail.dev/draining-since";

pub const COORDINATOR_PORT: u16 = 29600;
/// The key of the token in its Secret.
pub const TOKEN: &str = "token";
/// The suffix of the ConfigMap with an elastic job's state.
pub const RECORD: &str = "state";

pub fn selector(job: &CollectiveJob) -> String {
    format!("{JOB}={},{ROLE}=worker", job.name_any())
}

/// The name of one of the job's objects.
pub fn named(job: &CollectiveJob, part: impl std::fmt::Display) -> String {
    name_in(&job.name_any(), part)
}

pub fn name_in(job: &str, part: impl std::fmt::Display) -> String {
    format!("{job}-{part}")
}

pub fn labels(job: &CollectiveJob, role: &str) -> Value {
    json!({JOB: job.name_any(), ROLE: role})
}

pub fn metadata(job: &CollectiveJob, name: &str) -> Value {
    json!({
        "name": name,
        "labels": {JOB: job.name_any(), "app.kubernetes.io/managed-by": NAME},
        "ownerReferences": [job.controller_owner_ref(&())],
    })
}
