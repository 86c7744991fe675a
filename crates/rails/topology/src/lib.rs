//! Who can reach whom, by which rails and through which relays.
//!
//! A *site* is the members of one host that offer the same rails and addresses. A *cable* is a pair
//! of rails, on two sites, that can reach each other directly.
//!
//! Nothing here does I/O. Every member builds the same [`Survey`] from the rails that all members
//! offer. Each site's first member tries the cables that the survey suggests. From their reports,
//! every member builds the same [`Topology`].

mod fabric;
mod graph;
mod offer;
mod paths;
mod shape;
mod survey;
#[cfg(test)]
mod tests;

pub use fabric::Scope;
pub use offer::Kind;
pub use paths::{LAST_TIER, Path, Topology};
pub use shape::Shape;
pub use survey::{Candidate, Survey};
