//! A group's calls in their blocking, queued and batched forms. Each builds a
//! [`RawCall`](allrail_group::RawCall).

mod batch;
mod blocking;
mod queue;

pub use batch::Batch;
pub use queue::Queue;
