//! Reconciles one job: observes it, decides, stores the new status, and carries the decision out.

use crate::cluster::Cluster;
use crate::common::{Result, log};
use crate::coordinator::Coordinator;
use crate::objects::{self, Image};
use crate::observe::{ObservedPod, PodState};
use crate::policy::{Decision, Event, Facts, clip, decide};
use crate::queue::Ticket;
use crate::resource::{Attempt, CollectiveJob, Phase, Status};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Service, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use k8s_openapi::jiff::Timestamp;
use kube::runtime::controller::Action;
use kube::runtime::events::{self, EventType, Recorder};
use kube::{Client, Resource, ResourceExt};
use std::net::IpAddr;
use std::time::Duration;

/// The time between reconciliations while members are expected to join or leave.
const SHORT_REQUEUE: Duration = Duration::from_secs(1);
/// The time between reconciliations otherwise.
pub const LONG_REQUEUE: Duration = Duration::from_secs(5);
/// The most pods that one reconciliation creates or marks as members, so that it ends in time.
const MAX_NEW_PODS: usize = 64;

pub struct Context {
    pub client: Client,
    pub recorder: Recorder,
    pub image: Image,
}

pub async fn reconcile(job: &CollectiveJob, context: &Context) -> Result<Action> {
    let Some(mut cluster) = Cluster::open(context.client.clone(), job).await? else {
        return Ok(Action::await_change());
    };
    let before = cluster.job.status.clone().unwrap_or_default();
    let now = Timestamp::now();
    let mut spec = cluster.job.spec.clone();
    let read =
        async { Result::<_>::Ok((Ticket::read(&cluster, &before).await?, cluster.pods().await?)) };
    let (ticket, pods) = match read.await {
        Ok(read) => read,
        Err(cause) => {
            let message = Some(clip(&cause.to_string()));
            cluster.store_status(&Status { message, ..before }).await?;
            return Err(cause);
        }
    };
    let admitted = ticket.as_ref().map_or(Ok(u32::MAX), Ticket::admitted);
    let limit = admitted.as_ref().ok().filter(|&&most| most < spec.replicas);
    spec.replicas = *limit.unwrap_or(&spec.replicas);
    let seen: Vec<_> =
        pods.iter().map(|pod| ObservedPod::new(pod, spec.ranks_per_pod, now)).collect();

    let mut answer = None;
    if let Some(ip) = coordinator_address(&pods, &seen, &before) {
        let ask = async {
            let mut coordinator = Coordinator::at(ip, &cluster).await?;
            Result::<_>::Ok((coordinator.describe().await?, coordinator))
        };
        answer = Some(ask.await);
    }
    let unreachable =
        answer.as_ref().and_then(|answer| answer.as_ref().err()).map(ToString::to_string);
    let (roster, coordinator) = answer.and_then(Result::ok).unzip();

    let held_back = admitted.as_ref().err().map(String::as_str);
    let facts = Facts { spec: &spec, pods: &seen, roster: roster.as_ref(), held_back, now };
    let mut decision = decide(&facts, &before);
    if let Some(most) = limit.filter(|_| !decision.status.phase.is_final()) {
        decision.status.message.get_or_insert(format!("the queue has admitted only {most} pods"));
    }
    let mut status = Status {
        message: before.message.clone(),
        selector: objects::selector(&cluster.job),
        workload: ticket.as_ref().and_then(|ticket| ticket.workload_name(&cluster.job)),
        observed_generation: cluster.job.metadata.generation.unwrap_or_default(),
        ..decision.status.clone()
    };
    if !cluster.store_status(&status).await? {
        return Ok(Action::requeue(SHORT_REQUEUE));
    }
    let mut outcome =
        carry_out(&decision, &cluster, coordinator, ticket.as_ref(), context, now).await;
    if let Some(ticket) = &ticket {
        let is_idle =
            decision.create.is_empty() && seen.iter().all(|pod| pod.has_stopped || pod.is_overdue);
        outcome = outcome.and(ticket.update(&cluster, &context.image, is_idle).await);
    }
    let problem = outcome.as_ref().err().map(|cause| clip(&cause.to_string()));
    let news = problem.clone().filter(|_| problem != before.message);
    let blocked = news.map(|note| Event { is_warning: true, reason: "Blocked".into(), note });
    for event in decision.events.iter().chain(&blocked) {
        publish(event, &cluster.job, context).await;
    }
    status.message = problem.or(decision.status.message).or(unreachable.map(|text| clip(&text)));
    cluster.store_status(&status).await?;
    outcome?;

    let is_steady = status.members == spec.replicas * spec.ranks_per_pod || !spec.elastic;
    // Workloads are polled. They cannot be watched, since most clusters lack the kind.
    let is_queued = ticket.is_some_and(|ticket| ticket.is_open(&status, spec.suspend));
    Ok(match status.phase {
        Phase::Succeeded | Phase::Failed | Phase::Suspended
            if !is_queued && seen.iter().all(|pod| pod.has_stopped) =>
        {
            Action::await_change()
        }
        Phase::Running if is_steady && status.members > 0 => Action::requeue(LONG_REQUEUE),
        _ if before == status && status.message.is_some() => Action::requeue(LONG_REQUEUE),
        _ => Action::requeue(SHORT_REQUEUE),
    })
}

fn coordinator_address(pods: &[Pod], seen: &[ObservedPod], status: &Status) -> Option<IpAddr> {
    let serves = |pod: &ObservedPod| {
        let Attempt { number, generation, .. } = status.attempt;
        (pod.index, pod.attempt, pod.generation) == (None, number, generation)
            && pod.state == PodState::Running
            && !pod.is_out_of_reach()
    };
    let at = seen.iter().position(serves).filter(|_| !status.phase.is_final())?;
    pods[at].status.as_ref()?.pod_ip.as_ref()?.parse().ok()
}

async fn carry_out(
    decision: &Decision,
    cluster: &Cluster,
    coordinator: Option<Coordinator>,
    ticket: Option<&Ticket>,
    context: &Context,
    now: Timestamp,
) -> Result<()> {
    let job = &cluster.job;
    let attempt = &decision.status.attempt;
    for pod in decision.mark_members.iter().take(MAX_NEW_PODS) {
        cluster.mark_member(pod).await?;
    }
    for pod in &decision.drain {
        cluster.mark_draining(pod, now).await?;
    }
    if let Some(mut coordinator) = coordinator.filter(|_| !decision.retire.is_empty()) {
        coordinator.retire(decision.retire.clone()).await?;
    }
    for pod in &decision.delete {
        cluster.delete::<Pod>(pod).await?;
    }
    if attempt.size == 0 || decision.status.phase.is_final() {
        return Ok(());
    }
    cluster.token().await?;
    cluster.apply::<Service>(objects::coordinator_service(job)).await?;
    cluster.apply::<Service>(objects::worker_service(job)).await?;
    cluster.apply::<PodDisruptionBudget>(objects::disruption_budget(job)).await?;
    if job.spec.elastic {
        let [account, role, binding] = objects::coordinator_rights(job);
        cluster.create_if_missing::<ConfigMap>(objects::record(job)).await?;
        cluster.create_if_missing::<ServiceAccount>(account).await?;
        cluster.create_if_missing::<Role>(role).await?;
        cluster.create_if_missing::<RoleBinding>(binding).await?;
    }
    for &index in decision.create.iter().take(MAX_NEW_PODS) {
        if let Some(claim) = index.and_then(|index| objects::claim(job, index)) {
            cluster.create_if_missing::<PersistentVolumeClaim>(claim).await?;
        }
        let suffix = format!("-{:06x}", u32::from_le_bytes(allrail_wire::random()?) >> 8);
        let mut pod = match index {
            Some(index) => {
                objects::worker(job, attempt, index, &(objects::named(job, index) + &suffix))
            }
            None => objects::coordinator(job, attempt, &context.image),
        }?;
        if let Some(ticket) = ticket {
            ticket.place(&mut pod, cluster).await?;
        }
        // Remove the random suffix from the error. A new message each time would change the status,
        // and so trigger another reconciliation.
        let made = cluster.create_if_missing::<Pod>(serde_json::to_value(pod)?).await;
        made.map_err(|cause| cause.to_string().replace(&suffix, ""))?;
    }
    Ok(())
}

async fn publish(event: &Event, job: &CollectiveJob, context: &Context) {
    let Event { is_warning, reason, note } = event;
    let namespace = job.namespace().unwrap_or_default();
    log(format_args!("{namespace}/{}: {reason}: {note}", job.name_any()));
    let event = events::Event {
        type_: if *is_warning { EventType::Warning } else { EventType::Normal },
        reason: reason.clone(),
        note: Some(note.clone()),
        // The recorder merges events that differ only in `note`, so put the note here too.
        action: note[..note.floor_char_boundary(128)].into(),
        secondary: None,
    };
    if let Err(cause) = context.recorder.publish(&event, &job.object_ref(&())).await {
        log(format_args!("cannot record an event: {cause}"));
    }
}
