//! gRPC servers and clients that only a job's own processes can use.

mod acceptor;
mod access;
mod client;
mod connector;
mod monitored;
mod pages;
mod peers;
mod round_trip;
mod server;
mod tunnel;
mod tunnel_service;

pub use access::{Access, private_path};
pub use allrail_net::listen;
pub use client::{Connection, addresses, connect, describe, is_auth_failure, is_gone};
pub use connector::{Contacts, Routing};
pub use pages::serve_pages;
pub use peers::Peers;
pub use round_trip::RoundTrip;
pub use server::{Authenticator, serve};
pub use tunnel_service::tunnel_service;

/// The most bytes in a gRPC request.
pub const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The most bytes in a gRPC response, which may describe every member.
pub const MAX_RESPONSE_BYTES: usize = 32 << 20;

/// The metadata key that names the incarnation for which a call is meant.
const INCARNATION_KEY: &str = "allrail-incarnation";
