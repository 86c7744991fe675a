//! Runs one call's schedule on that call's memory.
//!
//! An [`Executor`] tracks which steps of which segments can run, and does their copying and
//! arithmetic. It knows nothing of links or frames: the engine sends and delivers the pieces.
#![allow(unsafe_code)]

mod arithmetic;
mod executor;
mod memory;
mod segment;
mod steps;
mod transcode;

pub use arithmetic::copy;
pub use executor::{Executor, Phase, StepRef};
pub use memory::{Allocate, CallExtra, Memory, Reduce};
pub use segment::{OwnedSegment, Plan, Segment};
pub use steps::StepError;
