//! The barrier actor: named barriers between peers, with no coordinator and outside the order of
//! a group's calls.
//!
//! Every member tells every other that it has arrived, and with what value if the barrier is an
//! agreement. Passing a barrier advances its generation.
//! A timeout does not, so a member can wait again.

mod actor;
mod service;
mod state;
#[cfg(test)]
mod tests;

pub use actor::{Barrier, Done, Forget, IsWaiting, Wait};
pub use service::service;
pub use state::{Action, RoundId, State, Visit};
