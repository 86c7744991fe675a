//! What the fixed and elastic state machines share: their actions, and the limits on rounds.

use crate::admission::Refusal;
use allrail_proto::Contact;
use allrail_proto::coordinator_message::Body as ToMember;
use allrail_types::Rank;
use std::time::Duration;

/// Identifies one stream between a member and the coordinator.
pub type Session = u64;

/// The most bytes in one member's part of a round.
pub const MAX_CONTRIBUTION_BYTES: usize = 192 << 10;

/// The least time between broadcasts of who is missing, whose cost is the square of `members`.
pub fn broadcast_interval(members: usize) -> Duration {
    Duration::from_micros(500) * members as u32
}

/// What a state machine asks the actor to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send this message on the stream.
    Send(Session, ToMember),
    /// End the stream with this refusal.
    Refuse(Session, Refusal),
    /// Find out whether this member's process still exists, and call `vanished` if not.
    Probe(Rank, Contact),
    /// Make this durable before carrying out any later action.
    Save(Box<crate::DurableState>),
    /// Carry out no later action unless this coordinator has the lease on its shared record.
    AwaitLease,
    /// Write this line to the coordinator's log.
    Log(String),
}
