//! Rails of your own, and what the command and the Python package need beyond the API.
//! Anything here may change in any release.
//!
//! To add a rail, implement [`Rail`], test it with the `allrail-conformance` crate, and pass it to
//! [`admit`] on every rank. Two ranks that offer a rail with the same name prefer it to TCP. They
//! fall back on TCP if its link breaks.

pub use allrail_group::RawCall;
pub use allrail_plane::Mode;
pub use allrail_rail::{
    Credentials, DialError, Frame, Hardware, Helpers, Link, LinkId, Links, Pages, Rail, Registry,
    Sink, Span, Transfer, Usage, accept_all, in_parallel,
};
pub use allrail_wire::{Header, Identity, Kind, Label, MAX_PAYLOAD_BYTES};

pub use allrail_elastic::Turn;

use crate::{Admitted, Communicator, Elastic, Failed, Group, Handover, Pending, Result, Settings};
use allrail_startup::Startup;

/// [`Communicator::admit`], with up to 8 rails of your own.
pub fn admit(settings: Settings, rails: Vec<Box<dyn Rail>>) -> Result<Admitted> {
    Startup::admit(settings, rails).map(Admitted)
}

/// Makes any call, and returns when it has finished.
#[inline]
pub fn call(group: &Group, call: RawCall<'_>) -> Result<()> {
    group.0.call(call)
}

/// Starts the call that `describe` builds from `buffers`. The call owns them until it has ended.
#[inline]
pub fn start<B: Send + 'static>(
    group: &Group,
    mode: Mode,
    buffers: B,
    describe: impl FnOnce(&mut B) -> RawCall<'_>,
) -> Result<Pending<B>, Failed<B>> {
    group.queue().start(mode, buffers, None, describe)
}

/// The total [`Usage`] of this rank's rails so far.
pub fn usage(world: &Communicator) -> Usage {
    world.0.data_plane().usage()
}

/// Whether some thread holds the lock of this rank's engine at this moment.
pub fn is_engine_locked(group: &Group) -> bool {
    group.0.data_plane().is_engine_locked()
}

/// The position among the rails of `rank` of the one that this rank's `rail` is cabled to. `None` if
/// messages to `rank` cannot be pinned to `rail`.
pub fn peer_rail(group: &Group, rank: usize, rail: usize) -> Option<usize> {
    group.0.peer_rail(rank, rail)
}

/// How many hosts the algorithms of `group` see.
pub fn hosts(group: &Group) -> u32 {
    group.0.data_plane().engine().hosts(group.0.index())
}

/// Makes a queued send or receive time out now, as if it had been given this `timeout`.
pub fn time_out<B>(message: &Pending<B>, timeout: std::time::Duration) {
    message.time_out(timeout);
}

/// Whether the spans of `group`'s calls are exported.
pub fn is_traced(group: &Group) -> bool {
    group.0.data_plane().recorder().is_exported()
}

/// In an elastic job, takes this member out for `reason`. In a fixed job, aborts the job.
pub fn interrupt(group: &Group, reason: &str) {
    group.0.interrupt(reason);
}

/// Makes this rank keep its links to the others when a rank is lost, for [`shrink`].
pub fn keep_links_after_loss(world: &Communicator) {
    world.0.data_plane().engine().may_shrink = true;
}

/// Ends all groups of a fixed job, which may have failed, and returns a new group of `survivors`.
/// They are ranks of `world`, and all of them must call this with the same list. If it fails, all
/// may try again with another list.
pub fn shrink(
    world: &mut Communicator,
    survivors: &[u32],
    timeout: std::time::Duration,
) -> Result<Group> {
    world.node()?.shrink(survivors, timeout).map(Group)
}

/// Runs the loop of [`Elastic::next_step`] once, and leaves any handover to the caller.
pub fn turn(job: &mut Elastic) -> Result<Turn<crate::Step>> {
    job.0.turn()
}

/// The step that [`turn`] would return, if that needs no wait, as mostly after [`commit_early`].
pub fn run_ahead(job: &mut Elastic) -> Option<crate::Step> {
    job.0.run_ahead().map(Into::into)
}

/// Ends a [`Turn::Handover`], and must follow each. `outcome` is the result of sharing the buffers.
pub fn end_handover(job: &mut Elastic, handover: &Handover, outcome: Result<()>) -> Result<()> {
    job.0.end_handover(handover, outcome)
}

/// Returns a function that does [`Elastic::retire`], and can be called while `job` is borrowed.
pub fn retire_handle(job: &Elastic) -> Box<dyn Fn() + Send + Sync> {
    Box::new(job.0.retire_handle())
}

/// Like [`Elastic::commit`], but returns once all members have approved. The coordinator records
/// the step while the next one runs. All members must use the same kind of commit.
pub fn commit_early(job: &mut Elastic, approve: bool) -> Result<bool> {
    job.0.commit_early(approve)
}

/// A group in which a handover's calls are made, unless it is for a checkpoint.
pub fn group_of(handover: &Handover) -> Option<Group> {
    handover.group().cloned().map(Group)
}
