//! The Kubernetes operator, which runs each `CollectiveJob` as a coordinator and worker pods.

mod cluster;
mod common;
mod coordinator;
mod leader;
mod metrics;
mod objects;
mod observe;
mod policy;
mod queue;
mod reconcile;
mod resource;

use clap::Parser;
use common::{NAME, Result, log};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::controller::{self, Action};
use kube::runtime::events::{Recorder, Reporter};
use kube::runtime::{Controller, watcher};
use kube::{Api, Client};
use leader::LeaderElection;
use metrics::Metrics;
use reconcile::{Context, LONG_REQUEUE, reconcile};
use resource::CollectiveJob;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::signal::unix::{SignalKind, signal};

/// The most jobs that are reconciled at once.
const MAX_CONCURRENT_JOBS: u16 = 16;
/// The time limit for reconciling one job.
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs allrail jobs as Kubernetes pods.
#[derive(Parser)]
#[command(name = NAME, version)]
enum Command {
    /// Run the operator, which manages the cluster's CollectiveJobs
    Run(Arguments),
    /// Coordinate one elastic job. The operator starts this in the job's coordinator pod
    Coordinator(coordinator::Arguments),
    /// Print the CustomResourceDefinition
    Crd,
}

#[derive(clap::Args)]
struct Arguments {
    /// The image for coordinator pods. It must contain allrail and allrail-operator
    #[arg(long)]
    image: String,
    /// A Secret with which to pull that image, in each job's namespace. May be repeated
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    pull_secrets: Vec<String>,
    /// Watch only this namespace [default: all]
    #[arg(long)]
    namespace: Option<String>,
    /// The port of /healthz, /readyz and /metrics
    #[arg(long, default_value_t = 8080)]
    port: u16,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(arguments) => actix::System::new().block_on(run(arguments)),
        Command::Coordinator(arguments) => {
            actix::System::new().block_on(coordinator::serve(arguments))
        }
        Command::Crd => {
            std::io::stdout().write_all(resource::definition().as_bytes()).map_err(Into::into)
        }
    };
    outcome.inspect_err(|error| log(error)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(Arguments { image, pull_secrets, namespace, port }: Arguments) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = Client::try_default().await?;
    let own = watcher::Config::default().labels(objects::JOB);
    let controller =
        Controller::new(scope::<CollectiveJob>(&client, &namespace), watcher::Config::default())
            .owns(scope::<Pod>(&client, &namespace), own)
            .with_config(controller::Config::default().concurrency(MAX_CONCURRENT_JOBS));

    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| NAME.into());
    let identity = format!("{host}_{:08x}", u32::from_le_bytes(allrail_wire::random()?));
    let mut election = LeaderElection::new(Api::default_namespaced(client.clone()), identity);
    let metrics = Metrics::new();
    let jobs = controller.store();
    let is_ready = election.is_api_reachable.clone();
    let listener = allrail_grpc::listen((Ipv6Addr::UNSPECIFIED, port).into())
        .or_else(|_| allrail_grpc::listen((Ipv4Addr::UNSPECIFIED, port).into()))
        .map_err(|cause| format!("cannot listen on port {port}: {cause}"))?;
    let shown = metrics.clone();
    allrail_grpc::serve_pages(listener, move |path| match path {
        "/healthz" => Some("ok\n".into()),
        "/readyz" => is_ready.load(Relaxed).then(|| "ok\n".into()),
        "/metrics" => shown.page(&jobs),
        _ => None,
    })?;

    let reporter = Reporter { controller: NAME.into(), instance: Some(host) };
    let image = objects::Image { name: image, pull_secrets };
    let context = Context { recorder: Recorder::new(client.clone(), reporter), client, image };
    let lead = async {
        let since = election.acquire().await;
        log("leading");
        metrics.leader.set(1);
        let retry = |_, _: &_, _| Action::requeue(LONG_REQUEUE);
        let reconciling = controller.run(timed_reconcile, retry, Arc::new((context, metrics)));
        let reconciling = reconciling.for_each(async |outcome| match outcome {
            Ok(_) | Err(controller::Error::ObjectNotFound(_)) => {}
            Err(controller::Error::ReconcilerFailed(cause, job)) => {
                log(format_args!("{job}: {cause}"))
            }
            Err(controller::Error::QueueError(cause)) => log(cause),
            Err(other) => log(other),
        });
        tokio::select! {
            () = election.keep_renewing(since) => "it has lost its lease",
            () = reconciling => "its watch has ended",
        }
    };
    let stop = tokio::select! {
        cause = lead => Err(cause.into()),
        _ = terminate.recv() => Ok(()),
    };
    election.release().await;
    stop
}

fn scope<K: cluster::Kind>(client: &Client, namespace: &Option<String>) -> Api<K> {
    match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

async fn timed_reconcile(
    job: Arc<CollectiveJob>,
    shared: Arc<(Context, Metrics)>,
) -> std::io::Result<Action> {
    let (context, metrics) = &*shared;
    let start = Instant::now();
    let outcome = tokio::time::timeout(RECONCILE_TIMEOUT, reconcile(&job, context)).await;
    metrics.seconds.observe(start.elapsed().as_secs_f64());
    let outcome = outcome.unwrap_or_else(|_| Err("the API server does not answer".into()));
    outcome.inspect_err(|_| _ = metrics.errors.inc()).map_err(std::io::Error::other)
}
