//! Keeps a link open on every path to a peer, and says who is at fault when none can be opened.

mod blame;
mod dialler;
mod flaps;
mod redial;

pub use dialler::Dialler;
pub use flaps::{Flaps, PROBATION};
pub use redial::LinkHistory;
