//! A job's coordinator: the operator's client for it, and the program that an elastic job's runs.

mod client;
mod contents;
mod record;
mod serve;

pub use client::Coordinator;
pub use serve::{Arguments, serve};
