//! Prometheus metrics over HTTP. No label has more values than there are operations or rails.

use super::Inspector;
use allrail_proto::RailReport;
use allrail_telemetry::{BOUNDS, Totals};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use std::fmt;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;

struct Metrics(Arc<Inspector>);

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Metrics")
    }
}

/// A metric's name and help text, and the function that reads its value from a `T`.
type Row<T> = (&'static str, &'static str, fn(&T) -> f64);

impl Collector for Metrics {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        let report = self.0.report(0, false);
        let recorder = self.0.data_plane.recorder();
        let waiting =
            report.pending.iter().filter(|call| call.tag.is_none()).map(|call| call.seconds);
        for (name, help, value) in [
            ("world_size", "The number of ranks", report.world_size.into()),
            ("epoch", "The job's epoch, which grows only in an elastic job", report.epoch.into()),
            ("failed", "1 once the job has failed", (!report.failure.is_empty()).into()),
            (
                "oldest_call_seconds",
                "The age of the oldest running collective or barrier",
                waiting.fold(0.0, f64::max),
            ),
        ] {
            out.encode_descriptor(name, help, None, Gauge)?.encode_gauge(&value)?;
        }
        let mut lost = out.encode_descriptor(
            "lost_spans",
            "Spans that the collector was too slow for",
            None,
            Counter,
        )?;
        lost.encode_counter::<NoLabelSet, _, u64>(&recorder.lost_spans(), None)?;

        let totals = recorder.totals();
        let mut durations =
            out.encode_descriptor("call_seconds", "How long calls took", None, Histogram)?;
        for (operation, totals) in &totals {
            let bounds = BOUNDS.iter().map(|&bound| bound as f64 / 1e9).chain([f64::INFINITY]);
            let buckets = Vec::from_iter(bounds.zip(totals.durations));
            let count = totals.durations.iter().sum();
            let labels = [("operation", operation.name())];
            let sum = totals.nanoseconds as f64 / 1e9;
            durations
                .encode_family(&labels)?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        let calls: [Row<Totals>; _] = [
            ("call_bytes", "The sizes of calls", |totals| totals.bytes as f64),
            ("call_failures", "Calls that failed", |totals| totals.failed as f64),
            ("wait_seconds", "Time in which calls waited for other ranks", |totals| {
                totals.waited as f64 / 1e9
            }),
        ];
        let operations: Vec<_> =
            totals.iter().map(|(operation, totals)| (operation.name(), totals)).collect();
        family(&mut out, true, &calls, "operation", &operations)?;

        let rails: Vec<_> = report.rails.iter().map(|rail| (&rail.name[..], rail)).collect();
        let counters: [Row<RailReport>; _] = [
            ("rail_sent_bytes", "Payload that a rail has sent", |rail| rail.sent_bytes as f64),
            ("rail_received_bytes", "Payload that a rail has received", |rail| {
                rail.received_bytes as f64
            }),
            ("rail_losses", "How often a rail was lost to a peer", |rail| rail.losses as f64),
        ];
        let gauges: [Row<RailReport>; _] = [
            ("rail_links", "A rail's open links", |rail| rail.links.into()),
            ("rail_lost_peers", "The peers to which a rail is lost at present", |rail| {
                rail.lost.len() as f64
            }),
        ];
        family(&mut out, true, &counters, "rail", &rails)?;
        family(&mut out, false, &gauges, "rail", &rails)
    }
}

/// Encodes the metric of each row, with one series for each of `items`. `label` holds the item's
/// name.
fn family<T>(
    out: &mut DescriptorEncoder,
    is_counter: bool,
    rows: &[Row<T>],
    label: &str,
    items: &[(&str, &T)],
) -> fmt::Result {
    for (name, help, value) in rows {
        let mut metric =
            out.encode_descriptor(name, help, None, if is_counter { Counter } else { Gauge })?;
        for (own, item) in items {
            // The encoder does not escape labels, and a device may have any name.
            let labels =
                [(label, own.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))];
            let mut series = metric.encode_family(&labels)?;
            match is_counter {
                true => series.encode_counter::<NoLabelSet, _, u64>(&value(item), None)?,
                false => series.encode_gauge(&value(item))?,
            }
        }
    }
    Ok(())
}

/// Serves `/metrics` for as long as the current tokio runtime runs.
pub fn serve_metrics(listener: TcpListener, inspector: Arc<Inspector>) -> io::Result<()> {
    let rank = ("rank".into(), inspector.config.rank.to_string().into());
    let mut registry = Registry::with_prefix_and_labels("allrail", [rank].into_iter());
    registry.register_collector(Box::new(Metrics(inspector)));
    allrail_grpc::serve_pages(listener, move |path| {
        let mut body = String::new();
        (path == "/metrics" && text::encode(&mut body, &registry).is_ok()).then_some(body)
    })
}
