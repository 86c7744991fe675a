//! The calls of a group. Each is a [`RawCall`](allrail_group::RawCall) that is made blocking, queued or in a batch.

mod batch;
mod blocking;
mod queue;

pub use batch::Batch;
pub use queue::Queue;
