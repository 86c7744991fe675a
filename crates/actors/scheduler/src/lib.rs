//! The scheduler and rail actors, and the driver that callers borrow.
//!
//! One engine has two drivers. Queued calls are driven by the [`Scheduler`], which sends the
//! engine's transfers to one actor for each rail. A thread that waits for a call instead borrows
//! the engine and the rails from the [`DataPlane`] and runs the same code itself, while the actors rest.
#![allow(unsafe_code)]

mod announce;
mod attach;
mod blame;
mod borrow;
mod cores;
mod diagnose;
mod dialler;
mod failover;
mod flaps;
mod keeper;
mod memory;
mod outbox;
mod phases;
mod plane;
mod rail_actor;
mod rails;
mod report;
mod scheduler;
mod service;

pub use phases::{Connect, Drain, Listen, Probe, SetPaths, Timeouts};
pub use plane::{CoreSupply, DataPlane};
pub use scheduler::{Scheduler, Wiring};
pub use service::service;
