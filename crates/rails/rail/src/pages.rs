//! Memory that is mapped straight from the kernel.

use crate::Span;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use std::io;
use std::ptr::{NonNull, null_mut};

/// Zeroed pages that share nothing with the heap, so that a device can lock them.
pub struct Pages(Span, Option<Box<dyn FnOnce() + Send>>);

// SAFETY: a shared reference gives access only to the address.
unsafe impl Sync for Pages {}

impl Pages {
    /// The size of a huge page.
    pub const HUGE: usize = 2 << 20;

    /// Maps at least `len` bytes.
    pub fn new(len: usize) -> io::Result<Self> {
        let too_long = || io::Error::from(io::ErrorKind::OutOfMemory);
        let unit = Self::unit(len);
        let len = len.max(1).checked_next_multiple_of(unit).ok_or_else(too_long)?;
        let slack = unit - rustix::param::page_size();
        let all = len.checked_add(slack).ok_or_else(too_long)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a mapping at an address of the kernel's choice replaces nothing, and the parts
        // that are unmapped lie outside the span.
        let start = unsafe {
            let first = rustix::mm::mmap_anonymous(null_mut(), all, access, MapFlags::PRIVATE)?;
            let before = first.addr().next_multiple_of(unit) - first.addr();
            let _ = rustix::mm::munmap(first, before);
            let _ = rustix::mm::munmap(first.byte_add(before + len), slack - before);
            first.byte_add(before)
        };
        Ok(Self(Span::from_raw(NonNull::new(start.cast()).ok_or_else(too_long)?, len), None))
    }

    /// The alignment of a mapping for `len` bytes. Its length is a multiple of this too.
    pub fn unit(len: usize) -> usize {
        if len >= 2 * Self::HUGE { Self::HUGE } else { rustix::param::page_size() }
    }

    /// Calls `release` just before the pages are unmapped, and so before their address can be reused.
    pub fn on_drop(&mut self, release: impl FnOnce() + Send + 'static) {
        self.1 = Some(Box::new(release));
    }

    /// Like [`new`](Self::new), but a forked child does not inherit the pages.
    pub fn private(len: usize) -> io::Result<Self> {
        let this = Self::new(len)?;
        // SAFETY: the range is this mapping.
        unsafe { rustix::mm::madvise(this.0.start().cast(), this.0.len(), Advice::LinuxDontFork) }?;
        Ok(this)
    }

    /// Asks for the pages to come from this NUMA node, while it has room. They must be untouched.
    pub fn prefer_node(&self, node: u32) -> io::Result<()> {
        let mut nodes = vec![0u64; node as usize / 64 + 1];
        nodes[node as usize / 64] = 1 << (node % 64);
        // The kernel reads one bit less than it is told to.
        let bits = 64 * nodes.len() + 1;
        let (start, len) = (self.0.start(), self.0.len());
        // SAFETY: the range is this mapping, and the mask has that many bits.
        match unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                len,
                libc::MPOL_PREFERRED,
                nodes.as_ptr(),
                bits,
                0,
            )
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// All the pages. The span is valid for as long as `self` lives.
    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|release| release());
        // SAFETY: the range is this mapping, and its spans are valid only until this drop.
        let _ = unsafe { rustix::mm::munmap(self.0.start().cast(), self.0.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_records_the_preferred_node() {
        let pages = Pages::new(1 << 20).unwrap();
        if let Err(cause) = pages.prefer_node(0) {
            // A kernel may lack NUMA, and a container may forbid the call.
            assert!(matches!(cause.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)), "{cause}");
            assert!(std::env::var_os("CI").is_none(), "CI must allow mbind: {cause}");
            return eprintln!("this process cannot choose a NUMA node: {cause}");
        }
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        let expected = format!("{:x} prefer:0", pages.span().start().addr());
        assert!(maps.lines().any(|line| line.starts_with(&expected)), "{maps}");
        assert!(pages.prefer_node(1000).is_err());
    }
}
