//! The operator's name, error type and log.

use std::io::Write;

pub type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// The operator's name as a field manager and a reporter of events. It also names the Lease.
pub const NAME: &str = "allrail-operator";

pub fn log(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("{NAME}: {message}\n").as_bytes());
}
