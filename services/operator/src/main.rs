//! The Kubernetes operator, which runs each `CollectiveJob` as a coordinator and worker pods.

mod cluster;
mod coordinator;
mod leader;
mod metrics;
mod objects;
mod observe;
mod policy;
mod reconcile;
mod resource;

use clap::Parser;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::controller::{self, Action};
use kube::runtime::events::{Recorder, Reporter};
use kube::runtime::{Controller, watcher};
use kube::{Api, Client};
use leader::Candidate;
use metrics::Metrics;
use reconcile::{Context, LATER, reconcile};
use resource::CollectiveJob;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::signal::unix::{SignalKind, signal};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Its name as a field manager and a reporter of events, and that of its Lease.
const NAME: &str = "allrail-operator";
/// The most jobs that are looked at at once, and how long that may take for each.
const MAX_ROUNDS: u16 = 16;
const ROUND_LIMIT: Duration = Duration::from_secs(60);

/// Runs allrail jobs as Kubernetes pods.
#[derive(Parser)]
#[command(name = NAME, version)]
enum Command {
    /// Look after the cluster's CollectiveJobs
    Run(Arguments),
    /// Print the CustomResourceDefinition
    Crd,
}

#[derive(clap::Args)]
struct Arguments {
    /// The image with the allrail command, for coordinators
    #[arg(long)]
    image: String,
    /// Look only at this namespace [default: all]
    #[arg(long)]
    namespace: Option<String>,
    /// The port of /healthz, /readyz and /metrics
    #[arg(long, default_value_t = 8080)]
    port: u16,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(arguments) => run(arguments).await,
        Command::Crd => {
            std::io::stdout().write_all(resource::definition().as_bytes()).map_err(Into::into)
        }
    };
    outcome.inspect_err(|error| log(error)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(Arguments { image, namespace, port }: Arguments) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = Client::try_default().await?;
    let own = watcher::Config::default().labels(objects::JOB);
    let controller =
        Controller::new(scope::<CollectiveJob>(&client, &namespace), watcher::Config::default())
            .owns(scope::<Pod>(&client, &namespace), own)
            .with_config(controller::Config::default().concurrency(MAX_ROUNDS));

    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| NAME.into());
    let identity = format!("{host}_{:08x}", u32::from_le_bytes(allrail_wire::random()?));
    let mut candidate = Candidate::new(Api::default_namespaced(client.clone()), identity);
    let metrics = Metrics::new();
    let jobs = controller.store();
    let is_ready = candidate.is_in_touch.clone();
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
    let context = Context { recorder: Recorder::new(client.clone(), reporter), client, image };
    let lead = async {
        let since = candidate.win().await;
        log("leading");
        metrics.leader.set(1);
        let rounds =
            controller.run(round, |_, _, _| Action::requeue(LATER), Arc::new((context, metrics)));
        let rounds = rounds.for_each(async |outcome| match outcome {
            Ok(_) | Err(controller::Error::ObjectNotFound(_)) => {}
            Err(controller::Error::ReconcilerFailed(cause, job)) => {
                log(format_args!("{job}: {cause}"))
            }
            Err(controller::Error::QueueError(cause)) => log(cause),
            Err(other) => log(other),
        });
        tokio::select! {
            () = candidate.hold(since) => "it has lost its lease",
            () = rounds => "its watch has ended",
        }
    };
    let stop = tokio::select! {
        cause = lead => Err(cause.into()),
        _ = terminate.recv() => Ok(()),
    };
    candidate.resign().await;
    stop
}

fn scope<K: cluster::Kind>(client: &Client, namespace: &Option<String>) -> Api<K> {
    match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

async fn round(
    job: Arc<CollectiveJob>,
    shared: Arc<(Context, Metrics)>,
) -> std::io::Result<Action> {
    let (context, metrics) = &*shared;
    let start = Instant::now();
    let outcome = tokio::time::timeout(ROUND_LIMIT, reconcile(&job, context)).await;
    metrics.seconds.observe(start.elapsed().as_secs_f64());
    let outcome = outcome.unwrap_or_else(|_| Err("the API server does not answer".into()));
    outcome.inspect_err(|_| _ = metrics.errors.inc()).map_err(std::io::Error::other)
}

fn log(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("{NAME}: {message}\n").as_bytes());
}
