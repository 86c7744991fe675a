//! Rails of your own, and what the command and the Python package need beyond the API.
//! Anything here may change in any release.
//!
//! Implement [`Rail`], prove it with the `allrail-conformance` crate, and give it to [`admit`] on
//! every rank. Two ranks that offer a rail of one name use it in preference to TCP, and fall back on
//! TCP if its link breaks.

pub use allrail_group::RawCall;
pub use allrail_rail::{
    Credentials, DialError, Link, LinkId, Links, Pages, Rail, Registry, Sink, Span, Transfer,
    Usage, accept_all,
};
pub use allrail_wire::{Header, Identity, Kind, Label, MAX_PAYLOAD_BYTES};

pub use allrail_elastic::Turn;

use crate::{Admitted, Communicator, Elastic, Failed, Group, Handover, Pending, Result, Settings};
use allrail_startup::Startup;

/// [`Communicator::admit`], with up to 8 further rails.
pub fn admit(settings: Settings, rails: Vec<Box<dyn Rail>>) -> Result<Admitted> {
    Startup::admit(settings, rails).map(Admitted)
}

/// Makes any call, and returns when it has finished.
#[inline]
pub fn call(group: &Group, call: RawCall<'_>) -> Result<()> {
    group.0.call(call)
}

/// Queues the call that `describe` makes of `buffers`, which it owns until it has ended.
pub fn queue<B: Send + 'static>(
    group: &Group,
    buffers: B,
    describe: impl FnOnce(&mut B) -> RawCall<'_>,
) -> Result<Pending<B>, Failed<B>> {
    group.queue().submit(buffers, None, describe)
}

/// What this rank's rails have spent so far, together.
pub fn usage(world: &Communicator) -> Usage {
    world.0.plane().usage()
}

/// Has a queued send or receive time out now, as if it had had this `timeout`.
pub fn time_out<B>(message: &Pending<B>, timeout: std::time::Duration) {
    message.time_out(timeout);
}

/// Whether the spans of `group`'s calls are exported.
pub fn is_traced(group: &Group) -> bool {
    group.0.plane().recorder().is_exported()
}

/// Takes this member out of an elastic job for `reason`, and aborts a fixed one.
pub fn interrupt(group: &Group, reason: &str) {
    group.0.interrupt(reason);
}

/// One turn of the loop in [`Elastic::next_step`].
pub fn turn(job: &mut Elastic) -> Result<Turn<crate::Step>> {
    job.0.turn()
}

/// Must follow a [`Turn::Handover`], with the outcome of sharing the buffers.
pub fn end_handover(job: &mut Elastic, handover: &Handover, outcome: Result<()>) -> Result<()> {
    job.0.end_handover(handover, outcome)
}

/// [`Elastic::retire`], for when the job itself is in use.
pub fn retirement(job: &Elastic) -> Box<dyn Fn() + Send + Sync> {
    Box::new(job.0.retirement())
}

/// The group in which a handover's calls are made.
pub fn group_of(handover: &Handover) -> Group {
    Group(handover.group().clone())
}
