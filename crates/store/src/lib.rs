//! A store of records, each of which has one shard on every rank's own disk.
//!
//! Rank 0's index alone decides which records exist. A shard is synced on every rank before its
//! record enters the index, and is removed or cut only after the index has changed. So whatever a
//! kill leaves behind is either complete, or unknown to the index and removed at the next opening.

mod directory;
mod follower;
mod index;
mod key;
mod leader;
mod local;
mod open;
mod shard;
mod store;

pub use key::Key;
pub use local::Shards;
pub use open::{Offer, open, open_local};
pub use shard::Shard;
pub use store::Store;

use allrail_orders::OrderService;
use allrail_types::{Error, ErrorKind, Member, MemberNames, Result};
use std::time::Duration;

/// What a store needs of its group.
pub trait StoreGroup: Send + Sync {
    /// This rank's position in the group.
    fn rank(&self) -> usize;
    /// The group's members, by rank.
    fn members(&self) -> &[Member];
    /// This member's service for sending and receiving orders.
    fn order_service(&self) -> &OrderService;
    /// An all-gather: returns every rank's `record`, by rank.
    fn exchange(&self, record: Vec<u8>) -> Result<Vec<Vec<u8>>>;
    /// Fails if the job has failed, or if `member` has left it.
    fn check(&self, member: Member) -> Result<()>;
    /// How long a call may wait for a live rank.
    fn timeout(&self) -> Option<Duration>;
    /// Reports a phase of start-up.
    fn report(&self, line: &str);
}

/// The error for a failure of the disk or the callbacks of `member`.
fn storage(names: &MemberNames, member: Member, cause: impl std::fmt::Display) -> Error {
    Error::blaming(ErrorKind::Storage, &[member], format!("on {}, {cause}", names.one(member)))
}

/// A copy of `error` with another message.
fn reworded(error: &Error, message: String) -> Error {
    let ranks = Vec::from_iter(error.ranks().iter().map(|&rank| rank as Member));
    Error::blaming(error.kind(), &ranks, message)
}
