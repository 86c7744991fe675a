//! Has Kueue admit a job whole, as one of its external integrations.
//!
//! The job gets one Workload for all of its pods, and has none until that is admitted. Kueue's pod
//! groups would not do: they delete the replacement of a pod that is on a dead node as surplus.

mod workload;

use crate::cluster::Cluster;
use crate::common::Result;
use crate::objects::{self, Image};
use crate::resource::{CollectiveJob, Phase, Status};
use allrail_types::hash_text;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::GroupVersionKind;
use serde_json::{Value, from_value, json};
use std::collections::BTreeSet;
use workload::{Placement, Workload};

const GROUP: &str = "kueue.x-k8s.io";
const QUEUE: &str = "kueue.x-k8s.io/queue-name";
const PRIORITY: &str = "kueue.x-k8s.io/priority-class";
/// The hash of what the Workload was made from, other than the number of pods.
const REQUEST: &str = "allrail.dev/request";

/// A job's place in its queue.
pub struct Ticket {
    /// `None` if the job has been taken out of its queue.
    queue: Option<String>,
    workload: Option<Workload>,
    /// Whether the Workload asks for other pods than the job now needs.
    is_outdated: bool,
}

impl Ticket {
    /// Returns `None` if the job has nothing to do with Kueue.
    pub async fn read(cluster: &Cluster, status: &Status) -> Result<Option<Self>> {
        let job = &cluster.job;
        let queue = label(job, QUEUE);
        if queue.is_none() && status.workload.is_none() {
            return Ok(None);
        }
        let workload = cluster.get_own::<Workload>(&name(job)).await?;
        let is_outdated = workload.as_ref().is_some_and(|workload| {
            // A running elastic job is not stopped for a change of size.
            let is_size_free = job.spec.elastic && status.attempt.size > 0;
            workload.annotations().get(REQUEST) != Some(&request(job))
                || !is_size_free && workers(workload) != job.spec.replicas
        });
        Ok(Some(Self { queue, workload, is_outdated }))
    }

    /// The Workload's name, for as long as the job has or needs one.
    pub fn workload_name(&self, job: &CollectiveJob) -> Option<String> {
        (self.queue.is_some() || self.workload.is_some()).then(|| name(job))
    }

    /// Whether the Workload may yet need to be made, changed or deleted.
    pub fn is_open(&self, status: &Status, is_suspended: bool) -> bool {
        match &self.workload {
            Some(workload) => {
                !status.phase.is_final() || workload.true_condition("Finished").is_none()
            }
            None => self.queue.is_some() && !status.phase.is_final() && !is_suspended,
        }
    }

    /// The most workers that the job may have, or the reason why it may have none.
    pub fn admitted(&self) -> Result<u32, String> {
        let Some(queue) = &self.queue else { return Ok(u32::MAX) };
        let waiting = format!("waiting in the queue {queue}");
        let Some(workload) = self.workload.as_ref().filter(|_| !self.is_outdated) else {
            return Err(waiting);
        };
        let stop = workload.true_condition("Evicted").or(workload.true_condition("Finished"));
        if stop.is_none() && workload.true_condition("Admitted").is_some() {
            return Ok(workers(workload));
        }
        let cause = stop.or(workload.condition("QuotaReserved"));
        Err(cause.map_or_else(|| waiting.clone(), |cause| format!("{waiting}: {}", cause.message)))
    }

    /// Brings the Workload up to date. `is_idle` says whether all of the job's pods have stopped.
    pub async fn update(&self, cluster: &Cluster, image: &Image, is_idle: bool) -> Result<()> {
        let job = &cluster.job;
        let phase = job.status.as_ref().map(|status| status.phase).unwrap_or_default();
        let Some(workload) = &self.workload else {
            if let Some(queue) = &self.queue
                && is_idle
                && !job.spec.suspend
                && !phase.is_final()
            {
                let made = cluster.apply::<Workload>(manifest(cluster, queue, image).await?).await;
                made.map_err(|cause| format!("{cause} (a queue needs Kueue 0.15 or later)"))?;
            }
            return Ok(());
        };
        let has = |kind| workload.true_condition(kind).is_some();
        let set = |kind, reason: &str, message| json!({"conditions": workload.conditions_with(&[(kind, true, reason)], message)});
        let status = match workload.true_condition("Evicted") {
            _ if phase.is_final() && has("Finished") => return Ok(()),
            _ if phase.is_final() => set("Finished", &format!("{phase:?}"), "the job has ended"),
            _ if self.queue.is_none()
                || is_idle && (job.spec.suspend || self.is_outdated || has("Finished")) =>
            {
                return cluster.delete::<Workload>(&name(job)).await;
            }
            Some(eviction) if is_idle && has("QuotaReserved") => {
                // After any other kind of eviction, Kueue decides when the job may queue again.
                let is_requeued = matches!(&*eviction.reason, "Preempted" | "NodeFailures");
                let changes = [
                    ("Requeued", is_requeued, &*eviction.reason),
                    ("QuotaReserved", false, "Pending"),
                    ("Admitted", false, "NoReservation"),
                    ("PodsReady", false, "WaitForStart"),
                ];
                let conditions = workload.conditions_with(&changes, &eviction.message);
                json!({"admission": null, "conditions": conditions})
            }
            None if phase == Phase::Running && !has("PodsReady") => {
                set("PodsReady", "Started", "the job is running")
            }
            _ => return Ok(()),
        };
        cluster.merge_status(workload, status).await
    }

    /// Confines a new pod to the nodes for which it was admitted.
    pub async fn place(&self, pod: &mut Pod, cluster: &Cluster) -> Result<()> {
        // Otherwise Kueue would queue the pod once more, by itself.
        pod.labels_mut().remove(QUEUE);
        let Some(status) = self.workload.as_ref().and_then(|workload| workload.status.as_ref())
        else {
            return Ok(());
        };
        let set = pod.labels()[objects::ROLE].clone();
        let assignments = status.admission.pod_set_assignments.iter().filter(|own| own.name == set);
        let mut placements = Vec::new();
        for flavor in BTreeSet::from_iter(assignments.flat_map(|own| own.flavors.values())) {
            let kind = GroupVersionKind::gvk(GROUP, "v1beta2", "ResourceFlavor");
            let spec = cluster.get_global(&kind, flavor).await?["spec"].take();
            placements.extend(from_value::<Option<Placement>>(spec)?);
        }
        let updates = status.admission_checks.iter().flat_map(|check| &check.pod_set_updates);
        placements.extend(updates.filter(|update| update.name == set).cloned());
        for Placement { labels, annotations, node_selector, tolerations, .. } in placements {
            pod.labels_mut().extend(labels);
            pod.annotations_mut().extend(annotations);
            let spec = pod.spec.get_or_insert_default();
            spec.node_selector.get_or_insert_default().extend(node_selector);
            spec.tolerations.get_or_insert_default().extend(tolerations);
        }
        Ok(())
    }
}

fn name(job: &CollectiveJob) -> String {
    format!("collectivejob-{}", job.name_any())
}

/// A label of the job, or else of its template.
fn label(job: &CollectiveJob, key: &str) -> Option<String> {
    let of_template = || job.spec.template["metadata"]["labels"][key].as_str().map(Into::into);
    job.labels().get(key).cloned().or_else(of_template).filter(|value| !value.is_empty())
}

fn request(job: &CollectiveJob) -> String {
    let spec = &job.spec;
    let parts =
        json!([label(job, QUEUE), label(job, PRIORITY), spec.template, spec.rdma_resources]);
    format!("{:016x}", hash_text(&parts.to_string()))
}

fn workers(workload: &Workload) -> u32 {
    workload.spec.pod_sets.iter().find(|set| set.name == "worker").map_or(0, |set| set.count)
}

async fn manifest(cluster: &Cluster, queue: &str, image: &Image) -> Result<Value> {
    let job = &cluster.job;
    let attempt = job.status.clone().unwrap_or_default().attempt;
    let worker = objects::worker(job, &attempt, 0, "worker")?.spec.unwrap_or_default();
    let coordinator = objects::coordinator(job, &attempt, image)?.spec;
    let mut spec = json!({
        "queueName": queue,
        "podSets": [
            {"name": "worker", "count": job.spec.replicas, "template": {"spec": worker}},
            {"name": "coordinator", "count": 1, "template": {"spec": coordinator}},
        ],
    });
    let own = label(job, PRIORITY).map(|name| (GROUP, "v1beta2", "WorkloadPriorityClass", name));
    let of_pods =
        worker.priority_class_name.map(|name| ("scheduling.k8s.io", "v1", "PriorityClass", name));
    if let Some((group, version, kind, name)) = own.or(of_pods) {
        let class = cluster.get_global(&GroupVersionKind::gvk(group, version, kind), &name).await?;
        spec["priority"] = json!(class["value"].as_i64().unwrap_or_default());
        spec["priorityClassRef"] = json!({"group": group, "kind": kind, "name": name});
    }
    let mut metadata = objects::metadata(job, &name(job));
    metadata["labels"]["kueue.x-k8s.io/job-uid"] = json!(job.uid());
    metadata["annotations"] = json!({REQUEST: request(job)});
    Ok(json!({"metadata": metadata, "spec": spec}))
}
