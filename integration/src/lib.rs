//! Helpers for the tests and benchmarks that run whole jobs.

mod lab;
mod load;
mod mirror;
mod process;
mod shards;
mod switch;
mod threads;

pub use lab::{Fault, Lab};
pub use load::Load;
pub use mirror::Mirror;
pub use process::{Process, TEST_TIMEOUT, memory_kib, own_address};
pub use shards::{offer, pattern};
pub use switch::{Port, Switch};
pub use threads::{Job, RAILS};
