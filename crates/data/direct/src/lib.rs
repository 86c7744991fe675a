//! Runs a short call straight on shared memory, on its caller's thread.
//!
//! The engine's queues and tables cost more than the rest of a short call. So a call of one segment
//! is compiled once into a [`Program`], which a [`Runner`] runs from top to bottom. If it meets
//! anything unusual, such as a late peer, a foreign frame or a lack of credit, it stops, and the
//! engine takes the call over from there. The frames are the same either way, so the ranks need not
//! agree on which way they take.
#![allow(unsafe_code)]

mod program;
mod runner;

pub use program::Program;
pub use runner::{DirectRails, Patience, Runner};
