//! Keeps a forked child from holding its parent's sockets open, which would hide the parent's
//! death from its peers.
//!
//! The sockets carry a mark in the kernel rather than an entry in a table, so no lock is held
//! across a fork, and nothing has to be told when one closes. The child finds them by reading
//! `/proc/self/fd`. Linux has no close-on-fork flag that would do this instead.

mod descriptors;
mod lock;

pub use descriptors::keep_from_children;
pub use lock::FileLock;
