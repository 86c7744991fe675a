//! How a record becomes a span.

use crate::{Part, Record, nanoseconds};
use allrail_types::{
    Algorithm, Compression, DType, Error, ErrorKind, GroupId, Op, Operation, Rank, mix,
};
use opentelemetry::trace::{
    Link, SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId, TraceState,
};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};
use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// A wait this long gets a span of its own, whose name says which rank caused it.
const SHOWN_WAIT_NS: u64 = 1_000_000;

/// The facts about the rank and its job that spans need besides their records.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub rank: Rank,
    pub job: u64,
    pub rails: Vec<String>,
    /// The fraction of traces that sampling leaves out.
    pub skipped: f64,
    pub failures: HashMap<ErrorKind, Error>,
}

impl Origin {
    /// Adds the record's spans to `out`, if its trace is sampled. With `is_labelled`, the call's
    /// span gets a [`rank_label`].
    pub fn spans(
        &self,
        record: &Record,
        is_labelled: bool,
        clock: &Clock,
        texts: &mut TextCache,
        out: &mut Vec<SpanData>,
    ) {
        let (trace, own) = self.ids(record);
        // OpenTelemetry's own sampler uses the same bits of the trace id, on which all ranks agree.
        let chance = u128::from_be_bytes(trace.to_bytes()) as u64 as f64 / u64::MAX as f64;
        if chance > 1.0 - self.skipped && record.failure.is_none() && record.part != Part::Stuck {
            return;
        }
        let span = |id, parent, name, (start, end): (u64, u64), attributes| {
            let times = (clock.wall(start), clock.wall(end.max(start)));
            SpanData { attributes, ..new_span(trace, id, parent, name, times, clock.scope.clone()) }
        };
        let times = (record.started, record.ended);
        let rank = KeyValue::new("allrail.rank", i64::from(self.rank));
        let rails = texts.of(Key::Rails(record.rails), || {
            let used = (0..).zip(&self.rails).filter(|(bit, _)| record.rails >> bit & 1 == 1);
            used.map(|(_, name)| &name[..]).collect::<Vec<_>>().join(",")
        });
        let (id, suffix) = match record.part {
            Part::Whole => (own, ""),
            Part::Stuck => (mix(own, record.ended), " (stuck)"),
            Part::Rail(sent) => {
                let bytes = [
                    counter("allrail.sent_bytes", sent),
                    counter("allrail.received_bytes", record.bytes - sent),
                ];
                let attributes = bytes.into_iter().chain([rank]).collect();
                return out.push(span(
                    mix(own, record.rails),
                    own.max(1).into(),
                    format!("rail {rails}").into(),
                    times,
                    attributes,
                ));
            }
        };
        let mut attributes = attributes(record, texts);
        attributes.extend([
            rank.clone(),
            KeyValue::new("allrail.rails", rails),
            counter("allrail.epoch", record.epoch.into()),
        ]);
        let name = ["allrail.", record.call.operation.name(), suffix].concat();
        out.push(span(id, SpanId::INVALID, name.into(), times, attributes));
        let call = out.last_mut().expect("it has just been pushed");
        call.links.links.extend(record.caller.span_context().map(Link::with_context));
        call.status = record.failure.map_or(Status::Unset, |kind| self.status(kind));
        let label = is_labelled.then(|| rank_label(call, self.rank));
        out.extend(label);
        if let (Some(late), (since, length @ SHOWN_WAIT_NS..)) = (record.late, record.longest) {
            let name = format!("waiting for rank {late}").into();
            // Jaeger sorts rows by their start in microseconds, and the rank's label should be first.
            let times = (since.max(record.started + 1000), since + length);
            out.push(span(mix(id, 0), id.max(1).into(), name, times, vec![rank]));
        }
    }

    /// Every rank derives the same trace id, so no context has to travel with the data.
    pub fn trace(&self, words: &[u64]) -> TraceId {
        let half = |seed| [self.job].iter().chain(words).copied().fold(seed, mix);
        // Zero is not a valid id.
        TraceId::from((u128::from(half(1)) << 64 | u128::from(half(2))).max(1))
    }

    fn ids(&self, record: &Record) -> (TraceId, u64) {
        let own = record.group_rank;
        let other = record.call.root.unwrap_or(Rank::MAX);
        // Messages are numbered for each sender and receiver.
        let pair = match record.call.operation {
            Operation::Send => mix(own.into(), other.into()),
            Operation::Receive => mix(other.into(), own.into()),
            _ => 0,
        };
        let trace = self.trace(&[record.epoch.into(), record.group.0, record.sequence, pair]);
        let low = u128::from_be_bytes(trace.to_bytes()) as u64;
        (trace, mix(mix(low, self.rank.into()), record.call.operation as u64))
    }

    fn status(&self, kind: ErrorKind) -> Status {
        Status::error(
            self.failures.get(&kind).map_or_else(|| format!("{kind:?}"), Error::to_string),
        )
    }
}

/// A child of `root` that takes no time and is named after the rank, as in `on rank 2`.
///
/// A row in Jaeger shows only the service's and the span's name. Users search by both, so neither
/// can hold the rank, and the rank gets a row of its own.
pub(crate) fn rank_label(root: &SpanData, rank: Rank) -> SpanData {
    let parent = root.span_context.span_id();
    let id = mix(u64::from_be_bytes(parent.to_bytes()), u64::MAX);
    let trace = root.span_context.trace_id();
    let name = format!("on rank {rank}").into();
    let times = (root.start_time, root.start_time);
    new_span(trace, id, parent, name, times, root.instrumentation_scope.clone())
}

fn new_span(
    trace: TraceId,
    id: u64,
    parent: SpanId,
    name: Cow<'static, str>,
    (start_time, end_time): (SystemTime, SystemTime),
    scope: InstrumentationScope,
) -> SpanData {
    let id = id.max(1).into();
    SpanData {
        span_context: SpanContext::new(trace, id, TraceFlags::SAMPLED, false, TraceState::NONE),
        parent_span_id: parent,
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name,
        start_time,
        end_time,
        attributes: Vec::new(),
        dropped_attributes_count: 0,
        events: SpanEvents::default(),
        links: SpanLinks::default(),
        status: Status::Unset,
        instrumentation_scope: scope,
    }
}

fn attributes(record: &Record, texts: &mut TextCache) -> Vec<KeyValue> {
    let Record { call, group, algorithm, .. } = record;
    let mut all = Vec::with_capacity(20);
    all.extend([
        KeyValue::new("allrail.operation", call.operation.name()),
        KeyValue::new("allrail.group", texts.of(Key::Group(*group), || group.to_string())),
        counter("allrail.group_rank", record.group_rank.into()),
        counter("allrail.group_size", record.group_size.into()),
        counter("allrail.sequence", record.sequence),
        KeyValue::new("allrail.dtype", texts.of(Key::Type(call.dtype), || call.dtype.to_string())),
        counter("allrail.count", call.count),
        counter("allrail.bytes", record.bytes),
        KeyValue::new(
            "allrail.algorithm",
            texts.of(Key::Algorithm(*algorithm), || algorithm.to_string()),
        ),
        counter("allrail.queued_us", record.began.saturating_sub(record.started) / 1000),
        counter("allrail.waited_us", record.waited / 1000),
    ]);
    let op = call.op.map(Op::name).or(call.custom.then_some("custom"));
    all.extend(op.map(|op| KeyValue::new("allrail.op", op)));
    if call.compression != Compression::None {
        all.push(KeyValue::new("allrail.compression", call.compression.name()));
    }
    let root = if call.operation.is_message() { "allrail.peer" } else { "allrail.root" };
    all.extend(call.root.map(|rank| counter(root, rank.into())));
    all.extend(record.late.map(|rank| counter("allrail.waited_for", rank.into())));
    all.extend(record.failure.map(|kind| KeyValue::new("allrail.error", format!("{kind:?}"))));
    all
}

#[derive(Clone, Copy, PartialEq)]
enum Key {
    Rails(u64),
    Group(GroupId),
    Type(DType),
    Algorithm(Algorithm),
}

/// A cache of attribute values for one batch, since most of its spans have the same ones.
#[derive(Default)]
pub(crate) struct TextCache(Vec<(Key, Arc<str>)>);

impl TextCache {
    fn of(&mut self, key: Key, make: impl FnOnce() -> String) -> Arc<str> {
        let known =
            self.0.iter().rev().take(16).find(|known| known.0 == key).map(|known| known.1.clone());
        known.unwrap_or_else(|| {
            let text = Arc::<str>::from(make());
            self.0.push((key, text.clone()));
            text
        })
    }
}

pub(crate) fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("allrail").with_version(env!("CARGO_PKG_VERSION")).build()
}

/// OTLP has no unsigned integers.
pub(crate) fn counter(key: &'static str, value: u64) -> KeyValue {
    KeyValue::new(key, i64::try_from(value).unwrap_or(i64::MAX))
}

/// One moment on both the records' clock and the wall clock.
pub struct Clock {
    nanoseconds: u64,
    wall: SystemTime,
    scope: InstrumentationScope,
}

impl Clock {
    /// Reads both clocks twice, and keeps the quicker reading. Preemption between the two clocks
    /// would shift a whole batch of spans.
    pub fn now() -> Self {
        let read = || {
            let instant = nanoseconds();
            let wall = SystemTime::now();
            (nanoseconds() - instant, instant, wall)
        };
        let (_, instant, wall) = read().min(read());
        Self { nanoseconds: instant, wall, scope: scope() }
    }

    /// Converts a record's time to wall-clock time.
    pub fn wall(&self, nanoseconds: u64) -> SystemTime {
        let apart = Duration::from_nanos(self.nanoseconds.abs_diff(nanoseconds));
        if nanoseconds < self.nanoseconds {
            self.wall.checked_sub(apart)
        } else {
            self.wall.checked_add(apart)
        }
        .unwrap_or(self.wall)
    }
}
