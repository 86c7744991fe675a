//! What is kept of one call.

use allrail_types::{Algorithm, Call, ErrorKind, GroupId, Member, Rank};
use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState};
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// A call that ran for this long is slow, and is kept when others are not.
const SLOW_NS: u64 = 10_000_000;

/// One call on one rank. Its times are in [`nanoseconds`](crate::nanoseconds).
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// What the rank passed.
    pub call: Call,
    /// The group that it called.
    pub group: GroupId,
    /// That group's.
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
    /// When the calls before it had ended.
    pub began: u64,
    /// When it ended.
    pub ended: u64,
    /// How long it waited for others in all.
    pub waited: u64,
    /// When its longest wait began, and how long that was.
    pub longest: (u64, u64),
    /// Who caused that one.
    pub late: Option<Member>,
    /// A bit for each rail that it used.
    pub rails: u64,
    /// Why it failed, if it did.
    pub failure: Option<ErrorKind>,
    /// The span in which it was made.
    pub caller: Caller,
    /// What of the call it tells.
    pub part: Part,
}

/// What a record tells of its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// That it has ended.
    Whole,
    /// That it is still running.
    Stuck,
    /// Its use of one rail, on which it sent this many of the record's bytes.
    Rail(u64),
}

impl Record {
    /// Whether it is worth keeping when there are too many.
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

    /// Its ids, unless it is none.
    pub fn span_context(self) -> Option<SpanContext> {
        let trace = TraceId::from_bytes(self.trace);
        let span = SpanId::from_bytes(self.span);
        Some(SpanContext::new(trace, span, self.flags, false, TraceState::NONE))
            .filter(SpanContext::is_valid)
    }
}
