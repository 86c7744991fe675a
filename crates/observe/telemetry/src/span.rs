//! How a record becomes a span.

use crate::{Part, Record, nanoseconds};
use allrail_types::{Algorithm, DType, Error, ErrorKind, GroupId, Op, Operation, Rank, mix};
use opentelemetry::trace::{
    Link, SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId, TraceState,
};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// A wait this long gets a span of its own, which names its cause where a trace is drawn.
const SHOWN_WAIT_NS: u64 = 1_000_000;

/// What a span needs besides its record.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub rank: Rank,
    pub job: u64,
    pub rails: Vec<String>,
    /// The share of traces that is left out.
    pub skipped: f64,
    pub failures: HashMap<ErrorKind, Error>,
}

impl Origin {
    /// Adds the record's spans, unless its trace is not sampled.
    pub fn spans(
        &self,
        record: &Record,
        clock: &Clock,
        texts: &mut Texts,
        out: &mut Vec<SpanData>,
    ) {
        let (trace, own) = self.ids(record);
        // The bits that OpenTelemetry's own sampler looks at, so all ranks decide alike.
        let chance = u128::from_be_bytes(trace.to_bytes()) as u64 as f64 / u64::MAX as f64;
        if chance > 1.0 - self.skipped && record.failure.is_none() && record.part != Part::Stuck {
            return;
        }
        let span = |id: u64, parent, name, (start, end): (u64, u64), attributes| SpanData {
            span_context: SpanContext::new(
                trace,
                id.max(1).into(),
                TraceFlags::SAMPLED,
                false,
                TraceState::NONE,
            ),
            parent_span_id: parent,
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name,
            start_time: clock.wall(start),
            end_time: clock.wall(end.max(start)),
            attributes,
            dropped_attributes_count: 0,
            events: SpanEvents::default(),
            links: SpanLinks::default(),
            status: Status::Unset,
            instrumentation_scope: clock.scope.clone(),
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
        let call = out.push_mut(span(id, SpanId::INVALID, name.into(), times, attributes));
        call.links.links.extend(record.caller.span_context().map(Link::with_context));
        call.status = record.failure.map_or(Status::Unset, |kind| self.status(kind));
        if let (Some(late), (since, length @ SHOWN_WAIT_NS..)) = (record.late, record.longest) {
            let name = format!("waiting for rank {late}").into();
            out.push(span(mix(id, 0), id.max(1).into(), name, (since, since + length), vec![rank]));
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

fn attributes(record: &Record, texts: &mut Texts) -> Vec<KeyValue> {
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

/// The texts of one batch, most of whose spans have the same.
#[derive(Default)]
pub(crate) struct Texts(Vec<(Key, Arc<str>)>);

impl Texts {
    fn of(&mut self, key: Key, make: impl FnOnce() -> String) -> Arc<str> {
        let known =
            self.0.iter().rev().take(16).find(|known| known.0 == key).map(|known| known.1.clone());
        known.unwrap_or_else(|| self.0.push_mut((key, make().into())).1.clone())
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
    /// The tighter of two readings: preemption within one would shift a whole batch of spans.
    pub fn now() -> Self {
        let read = || {
            let instant = nanoseconds();
            let wall = SystemTime::now();
            (nanoseconds() - instant, instant, wall)
        };
        let (_, instant, wall) = read().min(read());
        Self { nanoseconds: instant, wall, scope: scope() }
    }

    /// When a record's time was.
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
