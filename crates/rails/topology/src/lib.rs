//! Who can reach whom, by which rails and through which relays.
//!
//! Nothing here does I/O. Every member makes the same [`Survey`] of what all offer, some try the
//! cables that it suggests, and from what they report every member makes the same [`Topology`].

mod graph;
mod offer;
mod paths;
mod shape;
mod survey;
#[cfg(test)]
mod tests;

pub use offer::Kind;
pub use paths::{LAST_TIER, Path, Topology};
pub use shape::Shape;
pub use survey::{Candidate, Survey};
