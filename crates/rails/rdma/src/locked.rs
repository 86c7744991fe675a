//! How much memory RDMA locks, and the error for when the limit on that is too low.

use crate::{completions, connection, pool};
use rustix::process::{Resource, getrlimit};
use std::io::{self, ErrorKind};

/// The bytes that a link locks, including room for a real device's queues.
pub const LINK_BYTES: usize = connection::BYTES + (32 << 10);
/// The size of one entry in a real device's completion queue.
const COMPLETION_BYTES: usize = 64;

/// The bytes that a rail with room for `links` locks before it has any link.
pub fn rail_bytes(links: usize) -> usize {
    pool::BYTES + completions::queue_size(links).next_power_of_two() * COMPLETION_BYTES
}

/// The bytes that this process has locked for devices.
pub fn locked_now() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.split("VmPin:").nth(1).and_then(|rest| rest.split_whitespace().next());
    field.and_then(|kib| kib.parse().ok()).unwrap_or(0) << 10
}

/// Explains `cause` if the limit on locked memory may be behind it. `need` is for the whole process.
pub fn explain(cause: io::Error, need: usize) -> io::Error {
    let limit = getrlimit(Resource::Memlock).current;
    let fits = |&limit: &u64| {
        cause.kind() == ErrorKind::OutOfMemory
            || (cause.kind() == ErrorKind::PermissionDenied && limit == 0)
    };
    let Some(limit) = limit.filter(fits) else { return cause };
    let limit = limit >> 10;
    let need = need.div_ceil(1024) as u64;
    let need = if limit < need { format!("{need} KiB") } else { format!("more ({cause})") };
    let message = format!(
        "the limit on locked memory is {limit} KiB, but RDMA needs {need}: raise `ulimit -l`, or give the process the capability IPC_LOCK"
    );
    io::Error::new(cause.kind(), message)
}
