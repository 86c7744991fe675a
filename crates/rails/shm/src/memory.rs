//! The anonymous memory of one link.

use crate::ring::Ring;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

type Rings = [Ring; 2];

/// Creates zeroed memory for two rings. It is sealed, since this process would get SIGBUS if the
/// peer shrank it.
pub fn create() -> io::Result<OwnedFd> {
    let file =
        rustix::fs::memfd_create("allrail", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, size_of::<Rings>() as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Both rings, mapped into this process.
pub struct Mapping(NonNull<Rings>);

// SAFETY: the mapping is valid on every thread, and `Ring` is made to be shared.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: &OwnedFd) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !sealed || rustix::fs::fstat(file)?.st_size != size_of::<Rings>() as i64 {
            return Err(io::Error::other("the shared memory is unsealed or has the wrong size"));
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // A page becomes resident only when traffic first reaches it.
        let flags = MapFlags::SHARED;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), size_of::<Rings>(), protection, flags, file, 0)
        }?;
        NonNull::new(start.cast()).map(Self).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
    }

    #[inline]
    pub fn ring(&self, index: usize) -> &Ring {
        // SAFETY: the mapping is page-aligned, large enough and lives as long as `self`. Any bytes
        // make a `Ring`, and all of its fields have interior mutability.
        unsafe { &self.0.as_ref()[index] }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no borrow of it is left.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), size_of::<Rings>()) };
    }
}
