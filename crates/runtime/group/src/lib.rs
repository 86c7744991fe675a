//! A group of ranks, and the one untyped call through which every collective and message passes.
//!
//! A [`RawCall`] has the arguments of any operation. [`RawGroup::prepare`] checks them against the
//! operation's [`Signature`](allrail_types::Signature), and describes the call to the engine. The
//! typed API, the Python package, the benchmark and the probe are thin layers over these two.
#![allow(unsafe_code)]

mod actors;
mod agreement;
mod call;
mod group;
mod prepare;

pub use actors::{Actors, ask};
pub use agreement::{Agreement, Vote};
pub use call::RawCall;
pub use group::{Options, RawGroup};
