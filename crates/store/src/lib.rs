//! Records of which every rank keeps a shard on its own disk.
//!
//! Rank 0's index is the only truth. A shard is synced on every rank before its record enters the
//! index, and is removed or cut only after the index has let go of it. So whatever a kill leaves
//! behind is either whole, or unknown to the index and removed at the next opening.

mod directory;
mod follower;
mod holder;
mod index;
mod join;
mod key;
mod leader;
mod post;
mod shard;
mod store;

pub use holder::Shards;
pub use join::{Offer, open, open_local};
pub use key::Key;
pub use post::{Post, service};
pub use shard::Shard;
pub use store::Store;

use allrail_types::{Error, ErrorKind, Member, Result};
use std::time::Duration;

/// What a store needs of its group.
pub trait StoreGroup: Send + Sync {
    /// This rank's position in the group.
    fn rank(&self) -> usize;
    /// The group's members, by rank.
    fn members(&self) -> &[Member];
    /// This member's mailboxes.
    fn post(&self) -> &Post;
    /// Gives every rank every rank's record.
    fn exchange(&self, record: Vec<u8>) -> Result<Vec<Vec<u8>>>;
    /// Fails if the job has, or if `member` has left it.
    fn check(&self, member: Member) -> Result<()>;
    /// How long a call may wait for a live rank.
    fn timeout(&self) -> Option<Duration>;
    /// Reports a phase of start-up.
    fn report(&self, line: &str);
}

/// Trouble with the disk or the callbacks of `member`.
fn storage(member: Member, cause: impl std::fmt::Display) -> Error {
    Error::blaming(ErrorKind::Storage, &[member], format!("on rank {member}, {cause}"))
}

/// The same kind and ranks with other words.
fn reworded(error: &Error, message: String) -> Error {
    Error::blaming(
        error.kind(),
        &Vec::from_iter(error.ranks().iter().map(|&rank| rank as Member)),
        message,
    )
}
