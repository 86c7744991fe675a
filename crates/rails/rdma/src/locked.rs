//! How much memory RDMA locks, and the error for when the limit on that is too low.

use crate::verbs::{Device, Region};
use crate::{completions, connection, pool};
use allrail_rail::Pages;
use rustix::process::{Resource, getrlimit};
use std::io::{self, ErrorKind};
use std::sync::Arc;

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

/// How many of these `wanted` bytes a pool may lock, only to be faster. Half of the limit stays free
/// for links and for the user's buffers.
pub(crate) fn spare_bytes(device: &Arc<Device>, wanted: usize) -> usize {
    let Some(limit) = getrlimit(Resource::Memlock).current else { return wanted };
    let limit = usize::try_from(limit).unwrap_or(usize::MAX);
    let locked = locked_now();
    // A process with IPC_LOCK may exceed its limit. For any other this fails, and takes nothing.
    let exceeds = |pages: Pages| {
        // SAFETY: the region is dropped before the pages, and no request refers to it.
        unsafe { Region::new(device, pages.span(), false) }.is_ok()
    };
    if locked + wanted > limit && Pages::private(wanted).is_ok_and(exceeds) {
        return wanted;
    }
    wanted.min((limit / 2).saturating_sub(locked))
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
