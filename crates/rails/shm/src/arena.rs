//! The memory of one rank's allocated buffers, which its peers read zero-copy.
//!
//! All buffers share one file, so the arena costs a peer one descriptor and one mapping.

use allrail_rail::{Pages, Registry, Span};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

/// Linux has had it since 6.1.
const MADV_COLLAPSE: i32 = 25;

#[derive(Default)]
pub struct Arena {
    pub file: OnceLock<OwnedFd>,
    extents: Mutex<Extents>,
}

#[derive(Default)]
struct Extents {
    /// Each buffer's offset in the file and its length, by its address.
    by_address: BTreeMap<usize, (u64, usize)>,
    /// Each buffer's end in the file, by its offset.
    by_offset: BTreeMap<u64, u64>,
    file_bytes: u64,
}

impl Arena {
    /// The offset of `memory` in the file and the length of its buffer, if it lies within one buffer.
    #[inline]
    pub fn locate(&self, memory: Span) -> Option<(u64, usize)> {
        self.file.get()?;
        let extents = self.extents.lock();
        let address = memory.start().addr();
        let (start, &(offset, len)) = extents.by_address.range(..=address).next_back()?;
        (address + memory.len() <= start + len).then(|| (offset + (address - start) as u64, len))
    }

    /// Reserves the first gap in the file that is long enough for `span`.
    fn reserve(&self, span: Span) -> io::Result<(&OwnedFd, u64)> {
        let mut extents = self.extents.lock();
        let file = match self.file.get() {
            Some(file) => file,
            None => {
                let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
                let file = rustix::fs::memfd_create("allrail-buffers", flags)?;
                rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
                self.file.get_or_init(|| file)
            }
        };
        let len = span.len() as u64;
        let unit = Pages::unit(span.len()) as u64;
        let mut offset = 0;
        for (&start, &end) in &extents.by_offset {
            if offset + len <= start {
                break;
            }
            offset = end.next_multiple_of(unit);
        }
        if offset + len > extents.file_bytes {
            rustix::fs::ftruncate(file, offset + len)?;
            extents.file_bytes = offset + len;
        }
        extents.by_offset.insert(offset, offset + len);
        extents.by_address.insert(span.start().addr(), (offset, span.len()));
        Ok((file, offset))
    }

    fn release(&self, address: usize) {
        let Some(file) = self.file.get() else { return };
        let Some((offset, len)) = self.extents.lock().by_address.remove(&address) else { return };
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // The range is reused only if it was cleared, since a new buffer must hold zeros.
        if rustix::fs::fallocate(file, hole, offset, len as u64).is_ok() {
            self.extents.lock().by_offset.remove(&offset);
        }
    }
}

impl Registry for Arena {
    fn adopt(self: Arc<Self>, pages: &mut Pages) -> io::Result<()> {
        let span = pages.span();
        let arena = self.clone();
        let (file, offset) = self.reserve(span)?;
        let address = span.start().addr();
        pages.on_drop(move || arena.release(address));
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the range is `pages`, which nothing uses yet.
        unsafe { rustix::mm::mmap(span.start().cast(), span.len(), access, flags, file, offset) }?;
        if Pages::unit(span.len()) == Pages::HUGE {
            // Shared memory usually gets huge pages only through `MADV_COLLAPSE`. That skips ranges
            // with no page yet, so touch each first. If the kernel refuses, small pages work too.
            // SAFETY: as above, and the pages hold zeros already.
            unsafe {
                (0..span.len())
                    .step_by(Pages::HUGE)
                    .for_each(|at| span.start().add(at).write_volatile(0));
                libc::madvise(span.start().cast(), span.len(), MADV_COLLAPSE);
            }
        }
        Ok(())
    }

    unsafe fn register(&self, _: Span) -> io::Result<()> {
        Ok(())
    }

    fn deregister(&self, _: Span) {}
}

/// A peer's arena, mapped for reading.
pub struct PeerArena {
    file: OwnedFd,
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping is valid on every thread.
unsafe impl Send for PeerArena {}

impl PeerArena {
    pub fn new(file: OwnedFd) -> Self {
        Self { file, start: null_mut(), len: 0 }
    }

    /// Returns `len` bytes at `offset`. The mapping grows with the file.
    #[inline]
    pub fn view(&mut self, offset: u64, len: usize) -> io::Result<&[u8]> {
        let end = offset.saturating_add(len.max(1) as u64);
        if end > self.len as u64 {
            self.grow(end)?;
        }
        // SAFETY: the bytes are within the mapping, and the seal keeps the file from shrinking.
        Ok(unsafe { std::slice::from_raw_parts(self.start.add(offset as usize), len) })
    }

    #[cold]
    fn grow(&mut self, end: u64) -> io::Result<()> {
        let is_sealed = rustix::fs::fcntl_get_seals(&self.file)?.contains(SealFlags::SHRINK);
        let len = rustix::fs::fstat(&self.file)?.st_size as usize;
        if !is_sealed || end > len as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a piece outside its buffers"));
        }
        // SAFETY: the kernel picks the address, and no view of the old mapping is left.
        let start = unsafe {
            match self.len {
                0 => rustix::mm::mmap(
                    null_mut(),
                    len,
                    ProtFlags::READ,
                    MapFlags::SHARED,
                    &self.file,
                    0,
                ),
                old => rustix::mm::mremap(self.start.cast(), old, len, MremapFlags::MAYMOVE),
            }
        }?;
        self.start = start.cast();
        self.len = len;
        Ok(())
    }
}

impl Drop for PeerArena {
    fn drop(&mut self) {
        // SAFETY: this is its mapping, or nothing, and no view of it is left.
        let _ = unsafe { rustix::mm::munmap(self.start.cast(), self.len) };
    }
}
