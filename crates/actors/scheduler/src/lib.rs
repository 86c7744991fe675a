//! The scheduler actor: it drives the engine while no caller does, and acts on what the engine reports.

mod announce;
mod diagnose;
mod failover;
mod handlers;
mod phases;
mod scheduler;
mod service;

pub use handlers::HasLinksTo;
pub use phases::{Connect, Drain, Listen, Probe, SetPaths};
pub use scheduler::{Scheduler, Timeouts, Wiring};
pub use service::service;
