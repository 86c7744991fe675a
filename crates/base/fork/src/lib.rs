//! Keeps a forked child from holding its parent's sockets open, which would hide the parent's
//! death from its peers.
//!
//! The sockets are marked in the kernel, not listed in a table. So no lock is held across a fork,
//! and closing a socket needs no bookkeeping. The child finds the marked sockets by reading
//! `/proc/self/fd`. Linux has no close-on-fork flag that would do this instead.

mod descriptors;
mod lock;
mod mappings;

pub use descriptors::keep_from_children;
pub use lock::FileLock;
pub use mappings::keep_rdma_mappings_from_children;
