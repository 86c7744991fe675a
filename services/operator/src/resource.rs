//! The `CollectiveJob` resource. Its doc comments are what `kubectl explain` shows.

use k8s_openapi::api::core::v1::{PersistentVolumeClaimSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::jiff::Timestamp;
use kube::{CustomResource, CustomResourceExt, KubeSchema};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;

/// Ranks that run as pods and communicate through allrail.
#[derive(Clone, Debug, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "allrail.dev",
    version = "v1",
    kind = "CollectiveJob",
    shortname = "cjob",
    category = "all",
    doc = "Ranks that run as pods and communicate through allrail.",
    namespaced,
    status = "Status",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Members", type_ = "integer", json_path = ".status.members"),
    printcolumn(name = "Epoch", type_ = "integer", json_path = ".status.epoch"),
    printcolumn(name = "Restarts", type_ = "integer", json_path = ".status.restarts"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message"),
    printcolumn(name = "Last failure", type_ = "string", json_path = ".status.lastFailure"),
    validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')")
        .message("the name must start with a letter, and have at most 50 letters, digits and hyphens")
)]
#[x_kube(
    validation = Rule::new("self.replicas >= self.minReplicas")
        .message("replicas must be at least minReplicas"),
    validation = Rule::new("!has(self.maxReplicas) || self.replicas <= self.maxReplicas")
        .message("replicas must be at most maxReplicas"),
    validation = Rule::new("!self.elastic || has(self.maxReplicas)")
        .message("an elastic job needs maxReplicas"),
    validation = Rule::new("(has(self.maxReplicas) ? self.maxReplicas : self.replicas) * self.ranksPerPod <= 16384")
        .message("a job has at most 16384 ranks"),
    validation = Rule::new("has(self.template.spec) && size(self.template.spec.containers) > 0 && has(self.template.spec.containers[0].image)")
        .message("the template needs a container with an image"),
    validation = Rule::new("self.template.?spec.?restartPolicy.orValue('Never') == 'Never'")
        .message("the template's restartPolicy must be Never, since the operator restarts pods"),
    validation = Rule::new("self.elastic == oldSelf.elastic && self.ranksPerPod == oldSelf.ranksPerPod && self.shape == oldSelf.shape && has(self.tlsSecret) == has(oldSelf.tlsSecret) && (!has(self.tlsSecret) || self.tlsSecret == oldSelf.tlsSecret)")
        .message("elastic, ranksPerPod, shape and tlsSecret cannot be changed"),
    validation = Rule::new("has(self.checkpoints) == has(oldSelf.checkpoints) && (!has(self.checkpoints) || self.checkpoints.claimName == oldSelf.checkpoints.claimName)")
        .message("the claim for checkpoints cannot be changed"),
    validation = Rule::new("!oldSelf.elastic || self.minReplicas == oldSelf.minReplicas && has(self.maxReplicas) && self.maxReplicas == oldSelf.maxReplicas")
        .message("an elastic job's minReplicas and maxReplicas cannot be changed")
)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// The template for worker pods. Its first container is the rank. A change applies only to pods created after it.
    // This and the claim's spec are parsed only when used, so that one invalid job cannot make
    // a list of all jobs fail.
    #[schemars(schema_with = "bare::<PodTemplateSpec>")]
    pub template: Value,
    /// The number of worker pods.
    #[schemars(range(min = 1, max = 16384))]
    pub replicas: u32,
    /// The fewest worker pods. An elastic job waits while it has fewer.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = 16384))]
    pub min_replicas: u32,
    /// The most worker pods. Required for an elastic job.
    #[schemars(range(min = 1, max = 16384))]
    pub max_replicas: Option<u32>,
    /// Whether the program takes elastic steps. If not, all pods restart when one fails or the job is scaled.
    #[serde(default)]
    pub elastic: bool,
    /// How many copies of the first container each pod has.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = 64))]
    pub ranks_per_pod: u32,
    /// The devices to use, best first, as in ALLRAIL_RAILS. By default, all.
    #[serde(default)]
    #[schemars(length(max = 64), inner(length(min = 1, max = 256)))]
    pub rails: Vec<String>,
    /// The kind of rail to offer, as in ALLRAIL_TRANSPORT.
    #[serde(default)]
    pub transport: Transport,
    /// The cabling that must be there, as in ALLRAIL_SHAPE.
    #[serde(default)]
    pub shape: Shape,
    /// The resources that each rank requests from a device plugin, such as "rdma/hca: 1".
    #[serde(default)]
    pub rdma_resources: BTreeMap<String, Quantity>,
    /// The OTLP endpoint to export spans to, such as "http://jaeger:4317".
    #[schemars(length(max = 2048), regex(pattern = r"^https?://\S+$"))]
    pub otlp_endpoint: Option<String>,
    /// A Secret with ca.crt, tls.crt and tls.key, for mutual TLS.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub tls_secret: Option<String>,
    /// A volume for each pod. A pod's replacement gets the same volume. It is deleted with the job.
    pub volume_claim: Option<VolumeClaim>,
    /// Where the job keeps the checkpoints from which it resumes.
    pub checkpoints: Option<Checkpoints>,
    /// How many restarts after failures are allowed in total, of pods that are lost together or of the whole job.
    #[serde(default = "restart_budget")]
    #[schemars(range(min = 0, max = 1_000_000))]
    pub restart_budget: u32,
    /// While this is true, the job has no pods. When it is cleared, the job restarts.
    #[serde(default)]
    pub suspend: bool,
}

fn one() -> u32 {
    1
}

fn restart_budget() -> u32 {
    6
}

#[derive(Clone, Copy, Debug, Default, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Auto,
    Shm,
    Tcp,
    Rdma,
    Network,
}

#[derive(Clone, Copy, Debug, Default, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shape {
    #[default]
    Auto,
    Mesh,
    Ring,
    Chain,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeClaim {
    /// The path at which the ranks' containers mount the volume.
    #[schemars(length(max = 4096), regex(pattern = "^/"))]
    pub mount_path: String,
    /// The spec of each PersistentVolumeClaim.
    #[schemars(schema_with = "bare::<PersistentVolumeClaimSpec>")]
    pub spec: Value,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoints {
    /// A PersistentVolumeClaim that all pods can mount. ALLRAIL_CHECKPOINTS is a folder on it, with the job's name.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub claim_name: String,
    /// The time between an elastic job's checkpoints, such as "30s". By default, 5 minutes.
    #[schemars(length(min = 1, max = 64))]
    pub interval: Option<String>,
}

/// The schema of one of Kubernetes' own types, without the descriptions that make it ten times as large.
fn bare<T: JsonSchema>(_: &mut SchemaGenerator) -> Schema {
    let strip = RecursiveTransform(|schema: &mut Schema| {
        for key in ["description", "title"] {
            schema.remove(key);
        }
    });
    let settings = SchemaSettings::openapi3().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    settings.with_transform(strip).into_generator().into_root_schema_for::<T>()
}

#[derive(Clone, Debug, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The job's phase. Succeeded and Failed are final.
    pub phase: Phase,
    /// The worker pods that are starting or running.
    pub replicas: u32,
    /// Selects the worker pods.
    pub selector: String,
    /// The number of ranks in the job, according to the coordinator.
    pub members: u32,
    /// Increases whenever an elastic job's members change.
    pub epoch: u32,
    /// How much of the restart budget is spent.
    pub restarts: u32,
    /// The cause of the latest failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure: Option<String>,
    /// What the job is waiting for, or what keeps the operator from acting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The Workload with which the job waits in a queue of Kueue's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
    /// When the job succeeded or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub completion_time: Option<Timestamp>,
    /// The generation of the spec that this status is based on.
    pub observed_generation: i64,
    /// The operator's own record, which may change between versions.
    #[schemars(schema_with = "opaque")]
    pub attempt: Attempt,
}

fn opaque(_: &mut SchemaGenerator) -> Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// One run of the job as a whole, with a coordinator of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Attempt {
    pub number: u32,
    /// The number of pods with which the attempt began, or zero if it has not begun.
    pub size: u32,
    /// Whether all of those pods have been seen. A pod that is missing after that was deleted.
    pub launched: bool,
    /// The failed pods that have been charged to the restart budget and still exist.
    pub replaced: Vec<String>,
    /// When a restart was last charged, until the job has all of its members again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovering_since: Option<Timestamp>,
    /// The coordinator's latest fault, so that each is reported once.
    pub fault: String,
    /// Numbers the coordinators' pods, across attempts.
    pub generation: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, JsonSchema, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Restarting,
    Suspended,
    Succeeded,
    Failed,
}

impl Phase {
    pub const ALL: [Self; 6] = {
        use Phase::*;
        [Pending, Running, Restarting, Suspended, Succeeded, Failed]
    };

    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// The CustomResourceDefinition, as the chart has it.
pub fn definition() -> String {
    serde_json::to_string(&CollectiveJob::crd()).expect("its keys are strings") + "\n"
}

#[test]
fn the_chart_has_the_current_definition() {
    let read = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let is_current = read(include_str!("../chart/crds/collectivejobs.json")) == read(&definition());
    assert!(is_current, "run `just crd`");
}
