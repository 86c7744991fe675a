//! Collective communication between processes and hosts, over shared memory, TCP and RDMA.
//!
//! Every rank makes a [`Communicator`], and all make the same calls in the same order:
//!
//! ```no_run
#![doc = include_str!("../examples/sum.rs")]
//! ```
//!
//! Start it with `allrail run -n 4 -- ./sum`, or with torchrun, mpirun or srun.
#![allow(unsafe_code)]

mod buffer;
mod calls;
mod communicator;
mod elastic;
mod group;
mod pending;
mod reduction;
#[cfg(feature = "store")]
mod store;
mod tensor;
#[cfg(feature = "unstable")]
pub mod unstable;

pub use allrail_elastic::Handover;
pub use allrail_group::{Agreement, Vote};
pub use allrail_settings::{Progress, RailThreads, Settings, Shape, Transport};
#[cfg(feature = "store")]
pub use allrail_store::{Key, Offer, Shard, Shards, Store};
pub use allrail_types::{
    Algorithm, Complex, Compression, DType, Element, Error, ErrorKind, Op, Plain, Result, bf16, f16,
};
pub use buffer::Buffer;
pub use calls::{Batch, Queue};
pub use communicator::{Admitted, Communicator};
pub use elastic::{Elastic, Step};
pub use group::Group;
pub use pending::{Failed, Pending};
pub use reduction::Reduction;
pub use tensor::Tensor;
