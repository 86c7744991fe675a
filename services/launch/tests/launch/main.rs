//! Launches real processes.

mod ending;
mod harness;
mod signals;
mod streams;
