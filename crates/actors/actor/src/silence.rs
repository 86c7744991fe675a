//! The rules and error texts for silent ranks, which members and the coordinator share.

use crate::Clock;
use allrail_types::{Error, Member, MemberNames};
use std::time::Duration;

/// A rank that has been silent this long is named in a warning.
pub const SILENCE_WARNING: Duration = Duration::from_secs(10);

/// How long a member may be silent. It is under `timeout`, so that all ranks are told in time.
pub fn silence_limit(timeout: Duration) -> Duration {
    timeout - (timeout / 5).min(4 * Clock::TICK)
}

/// Whether a host that hears no other host should blame itself, given that it has `local` of the
/// job's `total` ranks. A host with half or more cannot know who is cut off, and blames the rest.
pub fn is_outnumbered(local: usize, total: usize) -> bool {
    2 * local < total
}

/// The error for a member that has, for example, "sent no heartbeat" (`what`) for `timeout`.
pub fn lost_to_silence(
    names: &MemberNames,
    member: Member,
    what: &str,
    timeout: Duration,
) -> Error {
    names.lost(member, format_args!("it has {what} for {timeout:?} (ALLRAIL_HEARTBEAT_TIMEOUT)"))
}
