//! Replaces a forked child's mappings of RDMA devices.
#![allow(unsafe_code)]

use rustix::fs::{Mode, OFlags};
use std::sync::Once;

/// Gives a forked child blank memory in place of the doorbells and queues of all RDMA devices.
///
/// A mapping holds its device open, as a descriptor does. The parent's queue pairs would then go on
/// answering after its death. Drivers add mappings at any time, so the child has to look for them.
pub fn keep_rdma_mappings_from_children() {
    static HOOK: Once = Once::new();
    // SAFETY: the handler neither allocates nor locks, so a forked child may run it.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(replace_all)) });
}

extern "C" fn replace_all() {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let Ok(maps) = rustix::fs::open(c"/proc/self/maps", flags, Mode::empty()) else { return };
    let mut buffer = [0; 4096];
    // Only the start of a longer line is kept, which is no device's.
    let mut line = [0; 256];
    let mut len = 0;
    while let Ok(count @ 1..) = rustix::io::read(&maps, &mut buffer) {
        for &byte in &buffer[..count] {
            if byte == b'\n' {
                replace(&line[..std::mem::take(&mut len)]);
            } else if len < line.len() {
                line[len] = byte;
                len += 1;
            }
        }
    }
}

fn replace(line: &[u8]) {
    let Some((start, end)) = rdma_range(line) else { return };
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a child cannot use its parent's verbs objects, and the range stays mapped in case
    // some library touches it at exit.
    unsafe { libc::mmap(start as *mut _, end - start, access, flags, -1, 0) };
}

/// The addresses in a line of `/proc/self/maps`, if it is for an RDMA device.
fn rdma_range(line: &[u8]) -> Option<(usize, usize)> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    fields.nth(4).filter(|path| path.starts_with("/dev/infiniband/uverbs"))?;
    usize::from_str_radix(start, 16).ok().zip(usize::from_str_radix(end, 16).ok())
}
