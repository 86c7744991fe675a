//! The registered memory that all links of a rail share.

use crate::buffers::Buffers;
use crate::verbs::{Device, Region};
use allrail_rail::{Pages, Usage};
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The longest frame.
pub const SLOT_BYTES: usize = 256 << 10;
/// The slots that a pool starts with. They fit in the usual limit of 8 MiB on locked memory.
const FIRST_OUTGOING: usize = 8;
const FIRST_INCOMING: usize = 12;
/// The bytes that a new pool locks.
pub const BYTES: usize = (FIRST_OUTGOING + FIRST_INCOMING) * SLOT_BYTES;

/// The slots of one direction. Each is registered separately, so that a key gives access to only one.
pub struct Slots {
    free: Mutex<Vec<Arc<Region>>>,
    /// The memory of all slots. It is locked while more are added.
    pages: Mutex<Vec<Pages>>,
    count: AtomicUsize,
    device: Arc<Device>,
    /// Whether peers write to them.
    is_open: bool,
    numa_node: Option<u32>,
}

/// A slot in use. It is free again once it is dropped.
pub struct Slot {
    pub region: Arc<Region>,
    home: Arc<Slots>,
}

impl Slots {
    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// Takes the slot that was used last, which is the likeliest to be in cache.
    pub fn take(self: &Arc<Self>) -> Option<Slot> {
        Some(Slot { region: self.free.lock().pop()?, home: self.clone() })
    }

    /// How many more slots a link that has `held` may take. A stuck link thus holds at most half of them.
    pub fn to_spare(&self, held: usize) -> usize {
        self.free.lock().len().saturating_sub(held).div_ceil(2)
    }

    /// Adds the slots that are missing to make `count`, or as many of those as `allow` says.
    fn grow(&self, count: usize, allow: impl FnOnce(usize) -> usize) -> io::Result<()> {
        let mut all = self.pages.lock();
        let missing = count.saturating_sub(self.count());
        let more = if missing > 0 { allow(missing) } else { 0 };
        if more == 0 {
            return Ok(());
        }
        all.push(Pages::private(more * SLOT_BYTES)?);
        let pages = all.last().expect("they have just been pushed");
        // Memory on another node is only slower.
        let _ = self.numa_node.map(|node| pages.prefer_node(node));
        for index in 0..more {
            let span = pages.span().slice(index * SLOT_BYTES..(index + 1) * SLOT_BYTES);
            // SAFETY: every slot in use keeps `self`, and so the pages.
            let region = unsafe { Region::new(&self.device, span, self.is_open) }?;
            self.free.lock().insert(0, Arc::new(region));
            self.count.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.home.free.lock().push(self.region.clone());
    }
}

/// The slots for frames from unregistered memory, and for frames to such memory.
#[derive(Clone)]
pub struct SlotPair {
    pub outgoing: Arc<Slots>,
    pub incoming: Arc<Slots>,
}

impl SlotPair {
    pub fn new(device: &Arc<Device>, numa_node: Option<u32>) -> io::Result<Self> {
        let new = |is_open, count| {
            let slots = Slots {
                free: Mutex::default(),
                pages: Mutex::default(),
                count: AtomicUsize::new(0),
                device: device.clone(),
                is_open,
                numa_node,
            };
            slots.grow(count, |all| all).map(|()| Arc::new(slots))
        };
        Ok(Self { incoming: new(true, FIRST_INCOMING)?, outgoing: new(false, FIRST_OUTGOING)? })
    }

    /// Adds slots until one link can have this many frames in flight, as far as locked memory is
    /// plentiful. This takes milliseconds.
    pub fn grow_for(&self, frames: usize) -> io::Result<()> {
        let device = &self.incoming.device;
        let allow = |slots| crate::locked::spare_bytes(device, slots * SLOT_BYTES) / SLOT_BYTES;
        // A link gets half of the slots, and writes half of its frames at once.
        self.incoming.grow(2 * frames, allow)?;
        self.outgoing.grow(frames, allow)
    }
}

/// What a rail's links use to move long frames.
pub struct Pool {
    pub slots: SlotPair,
    pub buffers: Arc<Buffers>,
    pub usage: Usage,
}
