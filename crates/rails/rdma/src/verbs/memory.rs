//! Memory that a device may use.

use super::{Device, non_null};
use allrail_rail::Span;
use ibverbs::ibv_access_flags as Access;
use ibverbs_sys::{IBV_MW_TYPE_2, ibv_mr, ibv_mw, ibv_sge};
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

/// Lets a device's writes to memory pass each other on PCIe, which some CPUs need for full speed. A
/// completion still comes after all the data that it reports.
const RELAXED_ORDERING: i32 = 1 << 20;

/// Registered memory.
pub struct Region {
    device: Arc<Device>,
    pub(super) raw: NonNull<ibv_mr>,
    pub span: Span,
}

// SAFETY: it is only read until it is dropped, which any thread may do.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Registers `span`. Peers can write to all of an `open` region, and to any other only through
    /// a [`Window`].
    ///
    /// # Safety
    /// `span` must stay mapped for as long as requests refer to it.
    pub unsafe fn new(device: &Arc<Device>, span: Span, open: bool) -> io::Result<Self> {
        let access = match open {
            true => Access::IBV_ACCESS_REMOTE_WRITE,
            false if device.has_windows() => Access::IBV_ACCESS_MW_BIND,
            false => Access(0),
        };
        let access = (access | Access::IBV_ACCESS_LOCAL_WRITE).0 as i32;
        let register = |access| {
            // SAFETY: the caller's promise.
            non_null(unsafe {
                (device.verbs.ibv_reg_mr)(device.domain, span.start().cast(), span.len(), access)
            })
        };
        // A library from before 2020 refuses the flag. A newer one drops it if the device lacks it.
        let raw = register(access | RELAXED_ORDERING).or_else(|_| register(access))?;
        Ok(Self { raw, device: device.clone(), span })
    }

    /// The key with which a peer writes to the region.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: it is registered.
        unsafe { self.raw.as_ref() }.rkey
    }

    /// The scatter/gather entry for `part` of the region.
    #[inline]
    pub fn part(&self, part: Span) -> ibv_sge {
        // SAFETY: it is registered.
        let lkey = unsafe { self.raw.as_ref() }.lkey;
        ibv_sge { addr: part.start().expose_provenance() as u64, length: part.len() as u32, lkey }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is registered, and not used again.
        unsafe { (self.device.verbs.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

/// A memory window. It opens part of a region to one queue pair, from a bind until an invalidation.
pub struct Window {
    device: Arc<Device>,
    pub(super) raw: NonNull<ibv_mw>,
    /// The key of its latest bind.
    pub key: u32,
}

// SAFETY: only its owner uses it.
unsafe impl Send for Window {}

impl Window {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let make = device.table().alloc_mw.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the domain is open, and the window that comes back is whole.
        unsafe {
            let raw = non_null(make(device.domain, IBV_MW_TYPE_2))?;
            Ok(Self { key: raw.as_ref().rkey, raw, device: device.clone() })
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: it was allocated, and is not used again.
        self.device.table().dealloc_mw.map(|free| unsafe { free(self.raw.as_ptr()) });
    }
}
