//! The barrier actor. Named barriers need no coordinator, and are not ordered with collectives.
//!
//! Every member tells every other that it has arrived, with its value if the barrier is an
//! agreement. Passing a barrier advances its generation. A timeout does not, so a member can retry.

mod actor;
mod service;
mod state;
#[cfg(test)]
mod tests;

pub use actor::{Barrier, ClearFailure, ForgetGroup, IsWaiting, Wait, WaitOutcome};
pub use service::service;
pub use state::{Action, BarrierCall, BarrierState, RoundId};
