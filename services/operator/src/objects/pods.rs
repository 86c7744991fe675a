//! The manifests of the coordinator's pod and the workers' pods.

use super::names::{ATTEMPT, COORDINATOR_PORT, GENERATION, INDEX, ROLE, TOKEN, metadata, named};
use super::variables::{CHECKPOINT_INTERVAL, CHECKPOINT_VOLUME, add_variables, text, variables};
use crate::common::{NAME, Result};
use crate::resource::{Attempt, CollectiveJob};
use allrail_types::hash_text;
use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::{
    Container, LocalObjectReference, Pod, PodSpec, PodTemplateSpec, Volume,
};
use kube::ResourceExt;
use serde_json::{Value, from_value, json};
use std::ops::Range;

/// The port of PyTorch's store, in a pod that has a network of its own.
const STORE_PORT: i32 = 29500;
/// Below the ports of Services and of outgoing connections.
const HOST_STORE_PORTS: Range<i32> = 20000..29000;
const TLS_FOLDER: &str = "/run/allrail/tls";
/// The image's user.
const USER: u32 = 65532;

/// The image of the coordinators.
pub struct Image {
    pub name: String,
    pub pull_secrets: Vec<String>,
}

/// The coordinator's pod. Its name is the same for a whole generation, so that has one at a time.
pub fn coordinator(job: &CollectiveJob, attempt: &Attempt, image: &Image) -> Result<Pod> {
    let is_ipv6 = std::env::var("KUBERNETES_SERVICE_HOST").is_ok_and(|host| host.contains(':'));
    let listen =
        format!("--listen={}:{COORDINATOR_PORT}", if is_ipv6 { "[::]" } else { "0.0.0.0" });
    let program = if job.spec.elastic { NAME } else { "allrail" };
    let mut command = vec![program.into(), "coordinator".into(), listen];
    if job.spec.elastic {
        command.push(format!("--job={}", job.name_any()));
        command.push(format!("--attempt={}", attempt.number));
        command.push(format!("--generation={}", attempt.generation));
    }
    let template = template(job)?.spec.unwrap_or_default();
    // A namespace with a quota admits no pod without limits.
    let ranks = job.spec.max_replicas.unwrap_or(job.spec.replicas) * job.spec.ranks_per_pod;
    let limits = json!({"cpu": "1", "memory": format!("{}Mi", 256 + ranks / 4)});
    let mut spec: PodSpec = from_value(json!({
        "containers": [{
            "name": "coordinator",
            "image": image.name,
            "command": command,
            "livenessProbe": {"grpc": {"port": COORDINATOR_PORT}, "timeoutSeconds": 5},
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": limits},
            "securityContext": {"readOnlyRootFilesystem": true},
        }],
    }))?;
    // The coordinator needs the workers' pull secrets, priority and tolerations, but not their node
    // selection.
    let mut secrets = template.image_pull_secrets.unwrap_or_default();
    secrets.retain(|secret| !image.pull_secrets.contains(&secret.name));
    secrets.extend(image.pull_secrets.iter().cloned().map(|name| LocalObjectReference { name }));
    spec.image_pull_secrets = Some(secrets);
    spec.priority_class_name = template.priority_class_name;
    spec.tolerations = template.tolerations;
    // It outlasts workers that are stopped together with it.
    spec.termination_grace_period_seconds = template.termination_grace_period_seconds;
    spec.service_account_name = job.spec.elastic.then(|| named(job, "coordinator"));
    complete_spec(job, &mut spec, None)?;
    // A deleted job of the same name may still have a coordinator's pod on a lost node.
    let suffix = hash_text(&job.uid().unwrap_or_default()) >> 40;
    let name = named(job, format_args!("coordinator-{}-{suffix:06x}", attempt.generation));
    let labels = json!({ROLE: "coordinator", GENERATION: attempt.generation.to_string()});
    assemble(job, attempt, &name, labels, Pod::default(), spec)
}

/// A worker's pod. `name` must never have been used, since the pod's members are named after it.
pub fn worker(job: &CollectiveJob, attempt: &Attempt, index: u32, name: &str) -> Result<Pod> {
    let template = template(job)?;
    let mut spec = template.spec.unwrap_or_default();
    let claim = job.spec.volume_claim.as_ref().map(|claim| (named(job, index), &*claim.mount_path));
    if let Some(checkpoints) = &job.spec.checkpoints {
        // A worker would fail with the same message, but use up the job's restarts.
        let interval = checkpoints.interval.clone().map(|text| (CHECKPOINT_INTERVAL.into(), text));
        allrail_settings::from_variables(&interval.into_iter().collect())
            .map_err(|cause| format!("in checkpoints.interval: {cause}"))?;
        mount_checkpoints(&mut spec, &checkpoints.claim_name)?;
    }
    complete_spec(job, &mut spec, claim)?;
    let mut rank = spec.containers.remove(0);
    let mut store_port = STORE_PORT;
    if spec.host_network == Some(true) {
        store_port = host_store_port(job, attempt, &rank);
        // The scheduler keeps pods apart that declare the same port.
        let ports = rank.ports.get_or_insert_default();
        if index == 0 && ports.iter().all(|port| port.container_port != store_port) {
            ports.push(from_value(json!({"containerPort": store_port, "hostPort": store_port}))?);
        }
    }
    if !job.spec.rdma_resources.is_empty() {
        let limits = rank.resources.get_or_insert_default().limits.get_or_insert_default();
        limits.extend(job.spec.rdma_resources.clone());
    }
    let mut ranks = vec![rank; job.spec.ranks_per_pod as usize];
    for (local, rank) in (0..).zip(&mut ranks) {
        add_variables(rank, variables(job, attempt, index, local, name, store_port))?;
        if local > 0 {
            rank.name = format!("{}-{local}", rank.name);
            rank.ports = None;
        }
    }
    spec.containers.splice(..0, ranks);
    spec.restart_policy = Some("Never".into());
    spec.hostname = Some(named(job, index));
    spec.subdomain = Some(named(job, "workers"));
    // A program that is process 1 ignores every signal for which it has no handler.
    if spec.host_pid != Some(true) {
        spec.share_process_namespace.get_or_insert(true);
    }
    // The coordinator is found by the name of its Service.
    if spec.host_network == Some(true) {
        spec.dns_policy.get_or_insert("ClusterFirstWithHostNet".into());
    }
    let own = template.metadata.unwrap_or_default();
    let mut pod = Pod::default();
    pod.metadata.labels = own.labels;
    pod.metadata.annotations = own.annotations;
    assemble(job, attempt, name, json!({ROLE: "worker", INDEX: index.to_string()}), pod, spec)
}

/// `MASTER_PORT` on the node's own network: the template's, or else one that other jobs are
/// unlikely to have.
fn host_store_port(job: &CollectiveJob, attempt: &Attempt, rank: &Container) -> i32 {
    let own = rank.env.iter().flatten().rfind(|variable| variable.name == "MASTER_PORT");
    own.and_then(|variable| variable.value.as_ref()?.trim().parse().ok()).unwrap_or_else(|| {
        let hash = hash_text(&format!("{} {}", job.uid().unwrap_or_default(), attempt.number));
        HOST_STORE_PORTS.start + (hash % HOST_STORE_PORTS.len() as u64) as i32
    })
}

fn mount_checkpoints(spec: &mut PodSpec, claim: &str) -> Result<()> {
    let volumes = spec.volumes.get_or_insert_default();
    let has_claim = |volume: &&Volume| {
        volume.persistent_volume_claim.as_ref().is_some_and(|source| source.claim_name == claim)
    };
    // A pod that has one claim as two volumes never starts.
    let name = match volumes.iter().find(has_claim) {
        Some(own) => own.name.clone(),
        None => {
            let source = json!({"claimName": claim});
            let volume = json!({"name": "allrail-checkpoints", "persistentVolumeClaim": source});
            volumes.push_mut(from_value(volume)?).name.clone()
        }
    };
    let first = spec.containers.first_mut().ok_or("the template has no container")?;
    let mount = from_value(json!({"name": name, "mountPath": CHECKPOINT_VOLUME}))?;
    first.volume_mounts.get_or_insert_default().push(mount);
    Ok(())
}

fn template(job: &CollectiveJob) -> Result<PodTemplateSpec> {
    Ok(from_value(job.spec.template.clone())
        .map_err(|cause| format!("in the template: {cause}"))?)
}

fn assemble(
    job: &CollectiveJob,
    attempt: &Attempt,
    name: &str,
    labels: Value,
    mut pod: Pod,
    spec: PodSpec,
) -> Result<Pod> {
    pod.metadata.merge_from(from_value(metadata(job, name))?);
    pod.metadata.merge_from(from_value(json!({"labels": labels}))?);
    pod.labels_mut().insert(ATTEMPT.into(), attempt.number.to_string());
    pod.spec = Some(spec);
    Ok(pod)
}

/// Gives the first container the job's secrets and mounts `claim` in it. Sets the fields that the
/// template leaves unset as the restricted Pod Security profile requires.
fn complete_spec(
    job: &CollectiveJob,
    spec: &mut PodSpec,
    claim: Option<(String, &str)>,
) -> Result<()> {
    let has_lasting_volume = spec.volumes.iter().flatten().any(outlasts_its_pod);
    let first = spec.containers.first_mut().ok_or("the template has no container")?;
    let token = json!({"secretKeyRef": {"name": named(job, TOKEN), "key": TOKEN}});
    let mut secrets = vec![json!({"name": "ALLRAIL_TOKEN", "valueFrom": token})];
    let mut mounts = Vec::new();
    if let Some(secret) = &job.spec.tls_secret {
        secrets.push(text("ALLRAIL_TLS", TLS_FOLDER));
        mounts.push(("allrail-tls", TLS_FOLDER, "secret", json!({"secretName": secret})));
    }
    if let Some((name, path)) = claim {
        mounts.push(("allrail-claim", path, "persistentVolumeClaim", json!({"claimName": name})));
    }
    for (name, path, kind, source) in mounts {
        let mount = from_value(json!({"name": name, "mountPath": path}))?;
        first.volume_mounts.get_or_insert_default().push(mount);
        spec.volumes.get_or_insert_default().push(from_value(json!({"name": name, kind: source}))?);
    }
    add_variables(first, secrets)?;

    spec.automount_service_account_token.get_or_insert(spec.service_account_name.is_some());
    spec.enable_service_links.get_or_insert(false);
    let pod = spec.security_context.get_or_insert_default();
    pod.seccomp_profile.get_or_insert(from_value(json!({"type": "RuntimeDefault"}))?);
    // `fsGroup` makes a new claim writable. But the kubelet would also change the group and mode of
    // every file on the user's own volumes.
    if !has_lasting_volume {
        pod.fs_group.get_or_insert(USER.into());
    }
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        container.termination_message_policy.get_or_insert("FallbackToLogsOnError".into());
        let own = container.security_context.get_or_insert_default();
        let user = own.run_as_user.or(pod.run_as_user);
        let is_non_root = own.run_as_non_root.or(pod.run_as_non_root).unwrap_or(user != Some(0));
        own.run_as_non_root = Some(is_non_root);
        if is_non_root && user.is_none() {
            own.run_as_user = Some(USER.into());
            own.run_as_group = own.run_as_group.or(pod.run_as_group).or(Some(USER.into()));
        }
        if is_non_root && own.privileged != Some(true) {
            own.allow_privilege_escalation.get_or_insert(false);
            own.capabilities.get_or_insert_default().drop.get_or_insert(vec!["ALL".into()]);
        }
    }
    Ok(())
}

fn outlasts_its_pod(volume: &Volume) -> bool {
    volume.empty_dir.is_none()
        && volume.ephemeral.is_none()
        && volume.config_map.is_none()
        && volume.secret.is_none()
        && volume.projected.is_none()
        && volume.downward_api.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pod_with_none_of_the_users_data_gets_a_group_for_its_volumes() {
        let group = |volume: Value| {
            let pod = json!({"containers": [{"name": "a"}], "volumes": [volume]});
            let spec = json!({"replicas": 1, "template": {"spec": pod}});
            let job = CollectiveJob::new("job", from_value(spec).unwrap());
            let mut spec = template(&job).unwrap().spec.unwrap();
            complete_spec(&job, &mut spec, Some(("claim".into(), "/cache"))).unwrap();
            spec.security_context.unwrap().fs_group
        };
        assert_eq!(group(json!({"name": "a", "emptyDir": {}})), Some(USER.into()));
        assert_eq!(group(json!({"name": "a", "persistentVolumeClaim": {"claimName": "b"}})), None);
    }
}
