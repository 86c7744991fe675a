//! Sockets, as the control plane and the rails use them, and what a child must not inherit.

mod devices;
mod fork;
mod health;
mod lock;
mod pipe;
mod rdma;
mod tcp;
mod tls;

pub use devices::{Device, devices, is_link_local, nearby, source_for};
pub use fork::keep_from_children;
pub use health::{Health, health};
pub use lock::FileLock;
pub use pipe::Pipe;
pub use rdma::{Gid, RdmaPort, rdma_ports};
pub use tcp::{Origin, dial, dial_first, keep_alive, listen, listen_on, tune_for_control};
pub use tls::{Stream, Tls, is_tls_refusal, tls_provider};
