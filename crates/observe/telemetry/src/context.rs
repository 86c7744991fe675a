//! Connects the actors' spans: across ranks by derived trace ids, and across gRPC by a header.

use crate::Caller;
use crate::worker::Shared;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanId, TraceId};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator};
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The header of W3C Trace Context.
pub const TRACEPARENT: &str = "traceparent";

thread_local!(static SEED: Cell<Option<u64>> = const { Cell::new(None) });

pub(crate) struct SeededIds(pub Arc<Shared>);

impl IdGenerator for SeededIds {
    fn new_trace_id(&self) -> TraceId {
        let derived = |seed| self.0.origin.lock().trace(&[seed]);
        SEED.get().map_or_else(|| RandomIdGenerator::default().new_trace_id(), derived)
    }

    fn new_span_id(&self) -> SpanId {
        RandomIdGenerator::default().new_span_id()
    }
}

impl std::fmt::Debug for SeededIds {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SeededIds")
    }
}

/// Puts `span` in the trace that every rank derives from `seed`, and links it to `caller`. The span
/// must be new and have no parent.
pub fn join_shared_trace(span: Span, seed: u64, caller: Caller) -> Span {
    caller.span_context().into_iter().for_each(|caller| span.add_link(caller));
    SEED.set(Some(seed));
    // The first request for a span's context generates its ids.
    span.context();
    SEED.set(None);
    span
}

/// Makes `parent` the OpenTelemetry parent of the new `span`.
///
/// A `tracing` parent would not do. It is released through the subscriber of the thread that drops
/// the child, which may be the program's subscriber.
pub fn with_parent(span: Span, parent: &Span) -> Span {
    let _ = span.set_parent(parent.context());
    span
}

/// The current span, as the value of [`TRACEPARENT`].
pub fn traceparent() -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut headers);
    headers.remove(TRACEPARENT)
}

/// Sets the parent of the new `span` from a [`TRACEPARENT`] value.
pub fn with_remote_parent(span: Span, traceparent: &str) -> Span {
    let headers = HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
    let _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    span
}

/// Runs `work` as if inside a span with these ids. Calls from Python link to their caller this way.
pub fn inside<R>(trace: u128, span: u64, flags: u8, work: impl FnOnce() -> R) -> R {
    use opentelemetry::trace::{SpanContext, TraceContextExt, TraceFlags, TraceState};
    let ids =
        SpanContext::new(trace.into(), span.into(), TraceFlags::new(flags), true, TraceState::NONE);
    let _attached = opentelemetry::Context::new().with_remote_span_context(ids).attach();
    work()
}
