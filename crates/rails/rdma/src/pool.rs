//! The registered memory that all links of a rail share.

use crate::buffers::Buffers;
use crate::verbs::{Device, Region};
use allrail_rail::{Pages, Usage};
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;

/// The longest frame.
pub const SLOT_BYTES: usize = 256 << 10;
const OUT_SLOTS: usize = 8;
const IN_SLOTS: usize = 12;
/// The bytes that a pool locks.
pub const BYTES: usize = (OUT_SLOTS + IN_SLOTS) * SLOT_BYTES;

/// A list of free slots. Each slot is registered separately, so that a key gives access to only one.
#[derive(Default)]
pub struct FreeSlots(Arc<Mutex<Vec<Arc<Region>>>>);

/// A slot in use. It goes back to its free list when it is dropped.
pub struct Slot {
    pub region: Arc<Region>,
    free_list: FreeSlots,
}

impl FreeSlots {
    /// Takes the slot that was used last, which is the likeliest to be in cache.
    pub fn take(&self) -> Option<Slot> {
        Some(Slot { region: self.0.lock().pop()?, free_list: Self(self.0.clone()) })
    }

    /// Whether a link that has `held` slots may take another. A stuck link thus holds at most half of them.
    pub fn can_spare(&self, held: usize) -> bool {
        self.0.lock().len() > held
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.free_list.0.lock().push(self.region.clone());
    }
}

/// The pool must outlive the rail's links.
pub struct Pool {
    /// The slots for frames from unregistered memory, and for frames to such memory.
    pub outgoing: FreeSlots,
    pub incoming: FreeSlots,
    pub buffers: Arc<Buffers>,
    pub usage: Usage,
    _pages: Pages,
}

impl Pool {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let pages = Pages::private(BYTES)?;
        let outgoing = FreeSlots::default();
        let incoming = FreeSlots::default();
        for index in 0..OUT_SLOTS + IN_SLOTS {
            let span = pages.span().slice(index * SLOT_BYTES..(index + 1) * SLOT_BYTES);
            let open = index < IN_SLOTS;
            // SAFETY: the pool keeps the pages, and outlasts the links that use them.
            let region = unsafe { Region::new(device, span, open) }?;
            if open { &incoming } else { &outgoing }.0.lock().push(Arc::new(region));
        }
        Ok(Self {
            outgoing,
            incoming,
            buffers: Buffers::new(device),
            usage: Usage::default(),
            _pages: pages,
        })
    }
}
