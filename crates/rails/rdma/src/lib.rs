//! The RDMA rail: one port of a device, and reliable queue pairs through it.
//!
//! A short frame is sent into one of the peer's posted receives. A long frame is first announced,
//! and the peer grants a destination, to which an RDMA write takes it. The destination is the
//! caller's buffer if that is registered, and otherwise a slot of the rail's pool.
#![cfg(feature = "verbs")]
#![allow(unsafe_code)]

mod buffers;
mod completions;
mod connection;
mod connector;
mod exchange;
mod handshake;
mod link;
mod locked;
mod pool;
mod rail;
mod runs;
mod verbs;

pub use connector::{Address, Options};
pub use exchange::Exchange;
pub use locked::{LINK_BYTES, explain, locked_now, rail_bytes};
pub use rail::RdmaRail;
pub use verbs::Quality;
