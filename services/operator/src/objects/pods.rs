//! The manifests of the coordinator's pod and the workers' pods.

use super::names::{ATTEMPT, COORDINATOR_PORT, INDEX, ROLE, TOKEN, metadata, named};
use crate::common::Result;
use crate::resource::{Attempt, CollectiveJob};
use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::{Container, EnvVar, Pod, PodSpec, PodTemplateSpec, Volume};
use kube::ResourceExt;
use serde_json::{Value, from_value, json};

const STORE_PORT: u16 = 29500;
const TLS_FOLDER: &str = "/run/allrail/tls";
const STATE_FOLDER: &str = "/var/lib/allrail";
/// The image's user.
const USER: u32 = 65532;

/// The coordinator's pod. Its name is the same for a whole attempt, so two cannot exist at once.
pub fn coordinator(job: &CollectiveJob, attempt: &Attempt, image: &str) -> Result<Pod> {
    let is_ipv6 = std::env::var("KUBERNETES_SERVICE_HOST").is_ok_and(|host| host.contains(':'));
    let listen =
        format!("--listen={}:{COORDINATOR_PORT}", if is_ipv6 { "[::]" } else { "0.0.0.0" });
    let mut command = vec!["allrail".into(), "coordinator".into(), listen];
    let state = || format!("--state={STATE_FOLDER}/attempt-{}.json", attempt.number);
    command.extend(job.spec.elastic.then(state));
    let template = template(job)?.spec.unwrap_or_default();
    // A namespace with a quota admits no pod without limits.
    let ranks = job.spec.max_replicas.unwrap_or(job.spec.replicas) * job.spec.ranks_per_pod;
    let limits = json!({"cpu": "1", "memory": format!("{}Mi", 256 + ranks / 4)});
    let mut spec: PodSpec = from_value(json!({
        "containers": [{
            "name": "coordinator",
            "image": image,
            "command": command,
            "livenessProbe": {"grpc": {"port": COORDINATOR_PORT}, "timeoutSeconds": 5},
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": limits},
            "securityContext": {"readOnlyRootFilesystem": true},
        }],
    }))?;
    // The coordinator needs the workers' pull secrets, priority and tolerations, but not their node
    // selection.
    spec.image_pull_secrets = template.image_pull_secrets;
    spec.priority_class_name = template.priority_class_name;
    spec.tolerations = template.tolerations;
    let state = job.spec.elastic.then(|| (named(job, "coordinator"), STATE_FOLDER));
    complete_spec(job, &mut spec, state)?;
    let name = named(job, format_args!("coordinator-{}", attempt.number));
    assemble(job, attempt, &name, json!({ROLE: "coordinator"}), Pod::default(), spec)
}

/// A worker's pod. `name` must never have been used, since the pod's members are named after it.
pub fn worker(job: &CollectiveJob, attempt: &Attempt, index: u32, name: &str) -> Result<Pod> {
    let template = template(job)?;
    let mut spec = template.spec.unwrap_or_default();
    let claim = job.spec.volume_claim.as_ref().map(|claim| (named(job, index), &*claim.mount_path));
    complete_spec(job, &mut spec, claim)?;
    let mut rank = spec.containers.remove(0);
    if !job.spec.rdma_resources.is_empty() {
        let limits = rank.resources.get_or_insert_default().limits.get_or_insert_default();
        limits.extend(job.spec.rdma_resources.clone());
    }
    let mut ranks = vec![rank; job.spec.ranks_per_pod as usize];
    for (local, rank) in (0..).zip(&mut ranks) {
        add_variables(rank, variables(job, attempt, index, local, name))?;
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

fn variables(
    job: &CollectiveJob,
    attempt: &Attempt,
    index: u32,
    local: u32,
    pod: &str,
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
        ("MASTER_PORT", STORE_PORT.to_string()),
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
    let fields = [("POD_NAME", "metadata.name"), ("NODE_NAME", "spec.nodeName")]
        .map(|(name, path)| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}));
    all.iter().map(|(name, value)| text(name, value)).chain(fields).collect()
}

/// A variable with a literal value. `$` is escaped, since the kubelet would expand `$(NAME)`.
fn text(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value.replace('$', "$$")})
}

/// Puts `variables` before the template's own, so that those can refer to them. If a name is in
/// both, the template's variable wins.
fn add_variables(container: &mut Container, variables: Vec<Value>) -> Result<()> {
    let own = container.env.get_or_insert_default();
    let mut added: Vec<EnvVar> = from_value(variables.into())?;
    added.retain(|variable| own.iter().all(|other| other.name != variable.name));
    own.splice(..0, added);
    Ok(())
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
