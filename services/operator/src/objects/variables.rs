//! The environment variables of a rank's container.

use super::names::{COORDINATOR_PORT, named};
use crate::common::Result;
use crate::resource::{Attempt, Checkpoints, CollectiveJob};
use k8s_openapi::api::core::v1::{Container, EnvVar};
use kube::ResourceExt;
use serde_json::{Value, from_value, json};

/// Where the volume for checkpoints is mounted. Each job has a folder in it.
pub const CHECKPOINT_VOLUME: &str = "/var/lib/allrail/checkpoints";
pub const CHECKPOINT_INTERVAL: &str = "ALLRAIL_CHECKPOINT_INTERVAL";

pub fn variables(
    job: &CollectiveJob,
    attempt: &Attempt,
    index: u32,
    local: u32,
    pod: &str,
    store_port: i32,
) -> Vec<Value> {
    let spec = &job.spec;
    let ranks = |pods: u32| (pods * spec.ranks_per_pod).to_string();
    let rank = (index * spec.ranks_per_pod + local).to_string();
    let size = ranks(spec.replicas);
    let word = |value: Value| value.as_str().unwrap_or_default().to_owned();
    let mut all = vec![
        ("ALLRAIL_COORDINATOR", format!("{}:{COORDINATOR_PORT}", named(job, "coordinator"))),
        ("ALLRAIL_STANDALONE", "1".into()),
        ("ALLRAIL_JOB", format!("{}.{}", job.name_any(), attempt.number)),
        ("ALLRAIL_RANK", rank.clone()),
        ("ALLRAIL_WORLD_SIZE", size.clone()),
        ("ALLRAIL_TRANSPORT", word(json!(spec.transport))),
        ("ALLRAIL_SHAPE", word(json!(spec.shape))),
        ("MASTER_ADDR", format!("{}.{}", named(job, 0), named(job, "workers"))),
        ("MASTER_PORT", store_port.to_string()),
        ("RANK", rank),
        ("WORLD_SIZE", size),
        ("LOCAL_RANK", local.to_string()),
        ("LOCAL_WORLD_SIZE", ranks(1)),
        ("GROUP_RANK", index.to_string()),
        ("PYTHONUNBUFFERED", "1".into()),
    ];
    if spec.elastic {
        let name = if spec.ranks_per_pod == 1 { pod.into() } else { format!("{pod}/{local}") };
        all.extend([
            ("ALLRAIL_NAME", name),
            ("ALLRAIL_MIN_SIZE", ranks(spec.min_replicas)),
            ("ALLRAIL_MAX_SIZE", ranks(spec.max_replicas.unwrap_or(spec.replicas))),
        ]);
    } else {
        all.push(("ALLRAIL_TORCH_STANDALONE", "1".into()));
    }
    all.extend((!spec.rails.is_empty()).then(|| ("ALLRAIL_RAILS", spec.rails.join(","))));
    all.extend(spec.otlp_endpoint.clone().map(|url| ("OTEL_EXPORTER_OTLP_ENDPOINT", url)));
    if let Some(Checkpoints { interval, .. }) = &spec.checkpoints {
        all.push(("ALLRAIL_CHECKPOINTS", format!("{CHECKPOINT_VOLUME}/{}", job.name_any())));
        all.extend(interval.clone().map(|interval| (CHECKPOINT_INTERVAL, interval)));
    }
    let fields = [("POD_NAME", "metadata.name"), ("NODE_NAME", "spec.nodeName")]
        .map(|(name, path)| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}));
    all.iter().map(|(name, value)| text(name, value)).chain(fields).collect()
}

/// A variable with a literal value. `$` is escaped, since the kubelet would expand `$(NAME)`.
pub fn text(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value.replace('$', "$$")})
}

/// Puts `variables` before the template's own, so that those can refer to them. If a name is in
/// both, the template's variable wins.
pub fn add_variables(container: &mut Container, variables: Vec<Value>) -> Result<()> {
    let own = container.env.get_or_insert_default();
    let mut added: Vec<EnvVar> = from_value(variables.into())?;
    added.retain(|variable| own.iter().all(|other| other.name != variable.name));
    own.splice(..0, added);
    Ok(())
}
