//! The record of one call.

use allrail_types::{Algorithm, Call, ErrorKind, GroupId, Member, Rank};
use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState};
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// A call that ran for this long is notable.
const SLOW_NS: u64 = 10_000_000;

/// One call on one rank. Its times are in [`nanoseconds`](crate::nanoseconds).
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// The call's description.
    pub call: Call,
    /// The group on which the call was made.
    pub group: GroupId,
    /// The group's epoch.
    pub epoch: u32,
    /// The call's number in that group.
    pub sequence: u64,
    /// The rank's position in the group.
    pub group_rank: Rank,
    /// How many ranks the group has.
    pub group_size: u32,
    /// The algorithm that ran.
    pub algorithm: Algorithm,
    /// The size of the call's data.
    pub bytes: u64,
    /// Whether the call was queued rather than blocking.
    pub queued: bool,
    /// When the call was made.
    pub started: u64,
    /// When the call began to run, after the calls before it had ended.
    pub began: u64,
    /// When the call ended.
    pub ended: u64,
    /// The total time for which the call waited for other ranks.
    pub waited: u64,
    /// The start and the length of the call's longest wait.
    pub longest: (u64, u64),
    /// The member that caused the longest wait.
    pub late: Option<Member>,
    /// A bit for each rail that the call used.
    pub rails: u64,
    /// Why the call failed, if it did.
    pub failure: Option<ErrorKind>,
    /// The span in which the call was made.
    pub caller: Caller,
    /// Which aspect of the call this record describes.
    pub part: Part,
}

/// The aspect of a call that a record describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The call has ended.
    Whole,
    /// The call is still running.
    Stuck,
    /// The call's use of one rail. It sent this many of the record's bytes, and received the rest.
    Rail(u64),
}

impl Record {
    /// Whether the call failed, is stuck or was slow. Such records survive a flood of others.
    #[inline]
    pub fn is_notable(&self) -> bool {
        self.failure.is_some()
            || self.part == Part::Stuck
            || self.ended.saturating_sub(self.began) >= SLOW_NS
    }
}

/// The span in which a call was made. The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    // Bytes, because the 16-byte alignment of a `TraceId` would pad every record.
    trace: [u8; 16],
    span: [u8; 8],
    flags: TraceFlags,
}

impl Caller {
    #[cold]
    pub(crate) fn current() -> Self {
        Self::of(&tracing::Span::current().context())
            .or_else(|| Context::map_current(Self::of))
            .unwrap_or_default()
    }

    fn of(context: &Context) -> Option<Self> {
        let span = context.span();
        let ids = span.span_context();
        ids.is_valid().then(|| Self {
            trace: ids.trace_id().to_bytes(),
            span: ids.span_id().to_bytes(),
            flags: ids.trace_flags(),
        })
    }

    /// The span's ids, if there is a span.
    pub fn span_context(self) -> Option<SpanContext> {
        let trace = TraceId::from_bytes(self.trace);
        let span = SpanId::from_bytes(self.span);
        Some(SpanContext::new(trace, span, self.flags, false, TraceState::NONE))
            .filter(SpanContext::is_valid)
    }
}
