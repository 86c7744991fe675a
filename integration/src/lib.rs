//! What the tests that run whole jobs share.

mod lab;
mod load;
mod process;
mod shards;
mod switch;
mod threads;

pub use lab::{Fault, Lab};
pub use load::Load;
pub use process::{PATIENCE, Process, own_address};
pub use shards::{offer, pattern};
pub use switch::{Port, Switch};
pub use threads::{Job, RAILS};
