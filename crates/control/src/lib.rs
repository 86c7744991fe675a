//! What the control plane's parts share: the threads that actors run on, the messages between
//! them, and gRPC that only the job can use.

mod access;
mod client;
mod clock;
mod door;
mod interrupt;
mod messages;
mod pages;
mod peers;
mod round_trip;
mod server;
mod signal;
mod silence;
mod thread;
mod tunnel;
mod watched;

pub use access::{Access, private_path};
pub use allrail_net::listen;
pub use client::{Connection, addresses, connect, describe, is_gone, is_unwelcome};
pub use clock::Clock;
pub use interrupt::{interrupted, watch_interrupts};
pub use messages::{Board, Regroup, Report, Verdict};
pub use pages::serve_pages;
pub use peers::{Contacts, Map, Peers};
pub use round_trip::RoundTrip;
pub use server::{Guard, serve};
pub use signal::{Signal, Waiter};
pub use silence::{SILENCE_WARNING, is_outnumbered, lost_to_silence, silence_limit};
pub use thread::{ActorThread, Lifeline};
pub use tunnel::tunnel_service;

/// The most bytes in a gRPC request.
pub const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The most bytes in a gRPC response, which may describe every member.
pub const MAX_RESPONSE_BYTES: usize = 32 << 20;

const INCARNATION_KEY: &str = "allrail-incarnation";
