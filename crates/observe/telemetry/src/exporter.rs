//! Setting up and closing the export.

use crate::Recorder;
use crate::config::Config;
use crate::span::{Origin, scope};
use crate::worker::{CLOSE_LIMIT, Shared, Worker};
use allrail_types::{Error, Rank, Result};
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use opentelemetry_sdk::trace::{
    Sampler, SdkTracerProvider, Span, SpanData, SpanExporter as _, SpanProcessor,
};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use tokio::sync::watch;
use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;

/// How many spans from `tracing` may wait for the collector.
const TRACED_QUEUE: usize = 2048;

/// Sends a [`Recorder`]'s records to an OTLP collector as spans, from a thread of its own.
///
/// Dropping the exporter sends the remaining records. It gives up at once if the collector is down,
/// and after 2 s if the collector is silent or slow.
pub struct Exporter {
    shared: Arc<Shared>,
    dispatch: Dispatch,
    /// Makes `tracing` ask every dispatcher whether a callsite is enabled. With only one dispatcher
    /// it asks the first thread to get there, and a thread without ours would disable the callsite.
    _second_dispatch: Dispatch,
    open: Option<watch::Sender<()>>,
    /// Disconnects when the thread is done. The mutex only makes it `Sync`.
    done: Mutex<mpsc::Receiver<Result<()>>>,
    pid: u32,
}

impl Exporter {
    /// Starts to export if `OTEL_EXPORTER_OTLP_ENDPOINT` or `OTEL_EXPORTER_OTLP_TRACES_ENDPOINT`
    /// is set and `OTEL_SDK_DISABLED` is not true. It does not wait for the collector.
    ///
    /// Telemetry never stops a job, so each problem goes to `warn`. The warnings call this rank `name`.
    pub fn from_env(
        rank: Rank,
        name: &str,
        world_size: u32,
        recorder: Arc<Recorder>,
        warn: impl Fn(String),
    ) -> Option<Self> {
        let mut ignored = Vec::new();
        let config = Config::read(&|variable| std::env::var_os(variable), &mut ignored);
        ignored.iter().for_each(|problem| warn(format!("{name} ignores {problem}")));
        let start = |config| Self::start(config, rank, name, world_size, recorder);
        let exporter = config.transpose()?.and_then(start);
        exporter.map_err(|problem| warn(format!("{name} exports no spans: {problem}"))).ok()
    }

    pub(crate) fn start(
        config: Config,
        rank: Rank,
        name: &str,
        world_size: u32,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        let resource = resource(&config, rank, world_size);
        let origin = Mutex::new(Origin { rank, skipped: 1.0 - config.ratio, ..Origin::default() });
        let shared =
            Arc::new(Shared { name: name.into(), recorder, origin, overflowed: AtomicU64::new(0) });
        let (queue, traced) = mpsc::sync_channel(TRACED_QUEUE);
        let (open, still_open) = watch::channel(());
        let (report, reports) = mpsc::channel();

        // The exporter's thread creates and drops the runtime, since the caller may be inside
        // another.
        let for_worker = shared.clone();
        let work = move || match connect(&config, &resource) {
            Ok((runtime, client)) => {
                let _ = report.send(Ok(()));
                runtime.block_on(Worker::new(for_worker, client, config, traced).run(still_open));
                // A plain drop would wait for a name lookup that hangs.
                runtime.shutdown_background();
            }
            Err(error) => drop(report.send(Err(error))),
        };
        std::thread::Builder::new()
            .name("allrail-spans".into())
            .spawn(work)
            .map_err(not_started)?;
        reports.recv().map_err(not_started)??;

        shared.recorder.exported.store(true, Ordering::Relaxed);
        Ok(Self {
            dispatch: dispatch(SpanForwarder { queue, shared: shared.clone() }),
            _second_dispatch: Dispatch::new(NoSubscriber::new()),
            shared,
            open: Some(open),
            done: Mutex::new(reports),
            pid: std::process::id(),
        })
    }

    /// Sets the job's id, from which trace ids derive, and the names of the rails. Call it before
    /// the first record is pushed.
    pub fn set_job(&self, job: u64, rails: &[String]) {
        let mut origin = self.shared.origin.lock();
        origin.job = job;
        origin.rails = rails.into();
    }

    /// A subscriber that exports the `tracing` spans whose target starts with `allrail`.
    pub fn dispatch(&self) -> Dispatch {
        self.dispatch.clone()
    }

    /// Sets the status message for records that fail with this kind of error. Call it before they
    /// are pushed, or their message may be only the error's kind.
    pub fn set_failure(&self, error: &Error) {
        self.shared.origin.lock().failures.insert(error.kind(), error.clone());
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.shared.recorder.exported.store(false, Ordering::Relaxed);
        let open = self.open.take();
        if self.pid != std::process::id() {
            // A forked child has no thread to wake or wait for.
            return std::mem::forget(open);
        }
        drop(open);
        // Not a join: the thread may be stuck writing to stderr.
        let _ = self.done.get_mut().recv_timeout(CLOSE_LIMIT + Duration::from_millis(150));
    }
}

fn not_started(cause: impl std::fmt::Display) -> Error {
    Error::system("start the span exporter", cause)
}

/// Makes a runtime, and a client that is bound to it and connects on first use.
fn connect(
    config: &Config,
    resource: &Resource,
) -> Result<(tokio::runtime::Runtime, SpanExporter)> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(not_started)?;
    let mut client = runtime.block_on(async { crate::client::connect(config) })?;
    client.set_resource(resource);
    Ok((runtime, client))
}

/// Later attributes override earlier ones.
fn resource(config: &Config, rank: Rank, world_size: u32) -> Resource {
    let (host, pod) = crate::place();
    Resource::builder_empty()
        .with_service_name("allrail")
        .with_attribute(KeyValue::new("host.name", host))
        .with_attributes(pod.map(|pod| KeyValue::new("k8s.pod.name", pod)))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_attributes(
            config.attributes.iter().cloned().map(|(key, value)| KeyValue::new(key, value)),
        )
        .with_attributes(config.service.clone().map(|name| KeyValue::new("service.name", name)))
        .with_attributes([
            KeyValue::new("process.pid", i64::from(std::process::id())),
            KeyValue::new("allrail.rank", i64::from(rank)),
            KeyValue::new("allrail.world_size", i64::from(world_size)),
        ])
        .build()
}

fn dispatch(forwarder: SpanForwarder) -> Dispatch {
    let sampler = Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(
        1.0 - forwarder.shared.origin.lock().skipped,
    )));
    let ids = crate::context::SeededIds(forwarder.shared.clone());
    let builder = SdkTracerProvider::builder().with_sampler(sampler).with_id_generator(ids);
    let provider = builder.with_span_processor(forwarder).build();
    let layer = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer_with_scope(scope()))
        .with_location(false)
        .with_threads(false)
        .with_tracked_inactivity(false);
    let ours = filter_fn(|metadata| metadata.target().starts_with("allrail"));
    Dispatch::new(tracing_subscriber::registry().with(layer).with(ours))
}

/// Passes finished `tracing` spans to the worker, without blocking an actor.
struct SpanForwarder {
    queue: mpsc::SyncSender<SpanData>,
    shared: Arc<Shared>,
}

impl SpanProcessor for SpanForwarder {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        if span.span_context.is_sampled() && self.queue.try_send(span).is_err() {
            self.shared.overflowed.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

impl std::fmt::Debug for SpanForwarder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SpanForwarder")
    }
}
