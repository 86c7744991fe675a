//! The barrier actor. Named barriers need no coordinator, and are not ordered with collectives.
//!
//! Every member learns that every other has arrived, and its value if the barrier is an agreement.
//! In a large group, members relay those arrivals. Passing a barrier advances its generation. A timeout does not, so a member can retry.

mod actor;
mod relays;
mod service;
mod state;
#[cfg(test)]
mod tests;
mod wait;

pub use actor::{Barrier, ClearFailure, ForgetGroup, IsWaiting, Wait, WaitOutcome};
pub use service::service;
pub use state::{Action, BarrierCall, BarrierState, News, RoundId};
