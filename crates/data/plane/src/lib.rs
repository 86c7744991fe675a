//! One rank's engine and rails under their locks, and the driver that callers borrow.
//!
//! The engine has two drivers. The scheduler and the rail actors drive queued calls. A thread that
//! waits for a call instead takes all the locks of the [`DataPlane`], and runs the same code itself
//! while the actors are idle. With spare cores, [`Worker`]s share the actors' copying and arithmetic.
#![allow(unsafe_code)]

mod actors;
mod attach;
mod borrow;
mod calls;
mod cores;
mod direct;
mod memory;
mod outbox;
mod plane;
mod rails;
mod record;
mod report;
mod shared_engine;
mod ticket;
mod workers;

pub use calls::Mode;
pub use cores::CoreSupply;
pub use outbox::Transfers;
pub use plane::{DataPlane, PlaneEvent, RailLosses};
pub use ticket::Ticket;
pub use workers::Worker;
