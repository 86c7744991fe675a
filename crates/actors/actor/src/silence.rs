//! The rules and words for silence that members and the coordinator share.

use crate::Clock;
use allrail_types::{Error, Member};
use std::time::Duration;

/// A rank that has been silent this long is named in a warning.
pub const SILENCE_WARNING: Duration = Duration::from_secs(10);

/// The silence after which to give up on a member, so that everyone knows within `timeout`.
pub fn silence_limit(timeout: Duration) -> Duration {
    timeout - (timeout / 5).min(4 * Clock::TICK)
}

/// Whether a host that hears no other is to blame itself, if it has `local` of the job's `total` ranks.
/// With half of them or more it cannot know which side is cut off, and names the other.
pub fn is_outnumbered(local: usize, total: usize) -> bool {
    2 * local < total
}

/// The error for a member that has done `what` for the whole heartbeat timeout.
pub fn lost_to_silence(member: Member, what: &str, timeout: Duration) -> Error {
    Error::lost(member, format_args!("it has {what} for {timeout:?} (ALLRAIL_HEARTBEAT_TIMEOUT)"))
}
