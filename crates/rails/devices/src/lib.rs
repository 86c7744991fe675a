//! This host's network devices, routes and RDMA ports, as the kernel lists them.

mod network;
mod numa;
mod rdma;

pub use network::{
    Device, devices, down_devices, is_link_local, megabits, nearby, numa_node, source_for,
};
pub use numa::processors_of;
pub use rdma::{Gid, PartitionKey, RdmaPort, rdma_ports};
