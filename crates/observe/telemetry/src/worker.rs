//! The thread that sends spans to the collector.
//!
//! The SDK's batch processor drops spans silently when its queue is full. Here the recorder's rings
//! are the queue. A record is read when a batch has room for it, and again if the export fails.

use crate::config::Config;
use crate::span::{Clock, Origin, TextCache, counter, rank_label};
use crate::{Record, Recorder};
use opentelemetry::trace::SpanId;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::trace::{SpanData, SpanExporter as _};
use parking_lot::Mutex;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Receiver;
use std::time::{Duration, UNIX_EPOCH};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// The most records in one request, and the most spans from `tracing`.
const BATCH: usize = 512;
/// In a batch with more records than this, only the notable calls get a [`rank_label`]. A label for
/// every call would double the spans of a job whose export is already costly.
const MAX_LABELLED_BATCH: usize = 128;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a closing exporter goes on sending.
pub(crate) const CLOSE_LIMIT: Duration = Duration::from_millis(1800);

/// The state that the exporter's handle shares with its thread.
pub(crate) struct Shared {
    /// What warnings call this rank.
    pub name: String,
    pub recorder: Arc<Recorder>,
    pub origin: Mutex<Origin>,
    /// Spans from `tracing` that found their queue full.
    pub overflowed: AtomicU64,
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    client: SpanExporter,
    config: Config,
    traced: Receiver<SpanData>,
    /// Taken from `traced`, and kept until the collector has them.
    held: Vec<SpanData>,
    /// For each ring, the first record that the collector does not have.
    next: [u64; 2],
    /// The number of lost spans that have not been reported to the collector yet.
    unreported_losses: u64,
    records: Vec<Record>,
    warned_of_loss: bool,
    warned_of_failure: bool,
}

impl Worker {
    pub fn new(
        shared: Arc<Shared>,
        client: SpanExporter,
        config: Config,
        traced: Receiver<SpanData>,
    ) -> Self {
        Self {
            shared,
            client,
            config,
            traced,
            held: Vec::new(),
            next: [0; 2],
            unreported_losses: 0,
            records: Vec::new(),
            warned_of_loss: false,
            warned_of_failure: false,
        }
    }

    /// Exports until the sender of `open` is dropped, and then sends the remaining spans.
    pub async fn run(mut self, open: watch::Receiver<()>) {
        let deadline = async {
            let _ = open.clone().changed().await;
            sleep(CLOSE_LIMIT).await;
        };
        let export = async {
            loop {
                let closing = open.has_changed().is_err();
                let pause = match self.send_batch().await {
                    Ok(count) if count >= BATCH => continue,
                    Ok(_) => until_next(self.config.period),
                    Err(cause) => {
                        self.warn_of_failure(&cause);
                        RETRY_INTERVAL
                    }
                };
                if closing {
                    return;
                }
                let _ = timeout(pause, open.clone().changed()).await;
            }
        };
        tokio::select! {
            () = export => {}
            () = deadline => self.warn_of_failure("it did not take the last of them in time"),
        }
    }

    /// Returns how many records and `tracing` spans the batch has consumed.
    async fn send_batch(&mut self) -> Result<usize, String> {
        let origin = self.shared.origin.lock().clone();
        let clock = Clock::now();
        let recorder = &self.shared.recorder;
        let mut spans = Vec::new();
        let mut texts = TextCache::default();
        let mut next = self.next;
        let mut count = 0;
        let mut lost = self.shared.overflowed.swap(0, Ordering::Relaxed);
        // The notable ones first.
        for (ring, next) in next.iter_mut().enumerate() {
            let first = recorder.read(ring, *next, BATCH - count, &mut self.records).max(*next);
            let first = if count == BATCH { first.max(recorder.oldest(ring)) } else { first };
            lost += first - std::mem::replace(&mut self.next[ring], first);
            *next = first + self.records.len() as u64;
            count += self.records.len();
            for record in &self.records {
                let is_labelled = count <= MAX_LABELLED_BATCH || record.is_notable();
                origin.spans(record, is_labelled, &clock, &mut texts, &mut spans);
            }
        }
        recorder.lost.fetch_add(lost, Ordering::Relaxed);
        self.unreported_losses += lost;
        self.held.extend(self.traced.try_iter().take(BATCH - self.held.len()));
        spans.extend_from_slice(&self.held);
        let roots = self.held.iter().filter(|span| span.parent_span_id == SpanId::INVALID);
        spans.extend(roots.map(|root| rank_label(root, origin.rank)));
        let mut lost = 0;
        if let Some(first) = spans.first_mut() {
            first.attributes.extend(
                (self.unreported_losses > 0)
                    .then(|| counter("allrail.lost_spans", self.unreported_losses)),
            );
            let sent = spans.len() as u64;
            match self.client.export(spans).await.map_err(|error| error.to_string()) {
                Ok(()) => lost = std::mem::take(&mut self.unreported_losses),
                Err(cause) if crate::client::is_rejection(&cause) => {
                    self.shared.recorder.lost.fetch_add(sent, Ordering::Relaxed);
                    self.unreported_losses += sent;
                    self.warn_of_failure(&cause);
                }
                Err(cause) => return Err(cause),
            }
        }
        let count = count + std::mem::take(&mut self.held).len();
        self.next = next;
        if lost > 0 && !std::mem::replace(&mut self.warned_of_loss, true) {
            self.warn(&format!(
                "lost {lost} spans that came faster than the collector took them; \
                 the attribute allrail.lost_spans counts these and any more"
            ));
        }
        Ok(count)
    }

    fn warn_of_failure(&mut self, cause: &str) {
        if !std::mem::replace(&mut self.warned_of_failure, true) {
            let cause = cause.replace(char::is_control, " ");
            self.warn(&format!("cannot export spans to {}: {cause:.300}", self.config.url));
        }
    }

    fn warn(&self, text: &str) {
        let line = format!("allrail: {}: {text}\n", self.shared.name);
        // One write keeps the line whole, and unlike `eprintln!` it survives a closed stderr.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

/// The time until the next multiple of `period` on the wall clock, so that all ranks export
/// together.
///
/// An export that takes a rank's core delays every rank's call. If the ranks exported at different
/// times, those delays would add up.
fn until_next(period: Duration) -> Duration {
    let since = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() % period.as_nanos();
    period - Duration::from_nanos(since as u64)
}
