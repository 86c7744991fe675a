//! The membership actor: the stream to the coordinator, the view, heartbeats, the rounds of
//! start-up, and the first cause of failure.
//!
//! Faults and departures go through the coordinator, so that all members hear the same first cause.
//! If the coordinator does not confirm one in time, the member tells its peers itself.
//!
//! In an elastic job the actor also follows the epochs and votes on steps. There, only the
//! coordinator decides.

mod actor;
mod messages;
mod service;
mod shrink;
mod state;
mod stream;
#[cfg(test)]
mod tests;

pub use actor::{Membership, Wiring};
pub use messages::{Decision, Enter, Exchange, Introduce, Join, Leave, Retire, StepVote};
pub use service::service;
pub use shrink::{FindEnded, Shrink, Suspend};
pub use state::{Action, MembershipConfig, MembershipState, StreamEnd, displaced};
pub use stream::Locate;
