//! This host's network devices, routes and RDMA ports, as the kernel lists them.

mod network;
mod rdma;

pub use network::{Device, devices, is_link_local, nearby, source_for};
pub use rdma::{Gid, PartitionKey, RdmaPort, rdma_ports};
