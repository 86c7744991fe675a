//! Collective algorithms as data, and their checker.
//!
//! A call's buffers are cut into *segments* that touch no common memory, and each segment into
//! *blocks*. A [`Schedule`] lists what one rank does for one segment, in terms of blocks, so it
//! serves every count. A [`Layout`] says where the blocks lie. Running several segments at once
//! pipelines any algorithm, in memory that does not grow with the message.

mod algorithms;
mod builder;
mod check;
mod choice;
mod cost;
mod hosts;
mod layout;
mod spec;
mod step;

pub use check::{Defect, check};
pub use choice::Networks;
pub use cost::Network;
pub use hosts::{Hosts, Position};
pub use layout::{Counts, Layout};
pub use spec::{Order, Pattern, ScheduleSpec};
pub use step::{Action, Combine, Region, Schedule, Space, Step};
