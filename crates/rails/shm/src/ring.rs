//! A queue of frames with one writer and one reader.
//!
//! A frame takes one slot. The slot holds a sequence stamp, the header and a short payload, so a
//! small message costs one cache line. Longer payloads go into a second ring of bytes. Stamps never
//! share memory with payloads, so old data cannot be mistaken for a new frame. For a zero-copy
//! payload, the slot holds only its offset in the writer's arena.
//!
//! A link may use only the start of both rings, so that the rest never becomes resident. A payload
//! that is too long for that capacity passes in parts, each with a slot of its own.

use crate::copy::Copier;
use crate::sync::{AtomicU32, AtomicU64, DATA_BYTES, SLOTS, fence};
use allrail_wire::Header;
use std::cell::UnsafeCell;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

pub const INLINE_BYTES: usize = 72;
/// Set in a stamp if the payload is zero-copy.
const ZERO_COPY: u64 = 1 << 63;

/// The longest payload. A ring at full capacity takes it in one part.
pub const MAX_FRAME_BYTES: usize = DATA_BYTES as usize / 4;

/// How many slots and bytes of a ring are used. Both are powers of two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    slots: u64,
    bytes: u64,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { slots: SLOTS, bytes: DATA_BYTES }
    }
}

impl Capacity {
    /// The largest capacity that keeps at most `budget` bytes resident, or the smallest if none does.
    pub fn within(budget: u64) -> Self {
        const PAGE: u64 = 4096;
        let mut capacity = Self::default();
        while capacity.bytes > PAGE
            && capacity.bytes + (capacity.slots * size_of::<Slot>() as u64).max(PAGE) + PAGE
                > budget
        {
            capacity.bytes /= 2;
            capacity.slots = capacity.slots.min(capacity.bytes / 512);
        }
        capacity
    }

    /// The longest part of a payload. A part must fit even after skipping a gap at the end of the
    /// ring, and beside what the reader has not yet reported as free.
    #[inline]
    fn part_bytes(self) -> usize {
        self.bytes as usize / 4
    }
}

#[repr(C, align(128))]
struct Slot {
    /// The number of frames written up to and including this one.
    stamp: AtomicU64,
    header: UnsafeCell<Header>,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

/// Keeps a field off its neighbours' cache lines.
#[derive(Default)]
#[repr(C, align(128))]
struct CachePadded<T>(T);

#[repr(C, align(4096))]
pub struct Ring {
    data: UnsafeCell<[u8; DATA_BYTES as usize]>,
    slots: [Slot; SLOTS as usize],
    /// The frames and bytes that the reader has finished with.
    freed: CachePadded<[AtomicU64; 2]>,
    /// Set while the reader wants to be woken.
    asleep: CachePadded<AtomicU32>,
    /// Set for good once the writer has revoked its zero-copy payloads.
    revoked: CachePadded<AtomicU32>,
}

/// Where a frame's bytes are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payload<'a> {
    /// In the ring. This is the payload's next part, which is usually all of it.
    Copied(&'a [u8]),
    /// At this offset in the writer's arena.
    ZeroCopy(u64),
}

/// How many frames and bytes have passed.
#[derive(Clone, Copy, Default)]
struct Position {
    frames: u64,
    bytes: u64,
}

impl Position {
    /// Where a payload of `len` bytes starts in the data ring, if it goes there, and the position
    /// after its frame. Both ends compute this, so the reader trusts no offset.
    #[inline]
    fn step(self, len: usize, capacity: Capacity) -> (Option<usize>, Self) {
        let frames = self.frames + 1;
        if len <= INLINE_BYTES {
            return (None, Self { frames, ..self });
        }
        let len = (len as u64).next_multiple_of(128);
        let mask = capacity.bytes - 1;
        let wraps = (self.bytes & mask) + len > capacity.bytes;
        let start = if wraps { (self.bytes + mask) & !mask } else { self.bytes };
        (Some((start & mask) as usize), Self { frames, bytes: start + len })
    }

    #[inline]
    fn leads(self, other: Self, frames: u64, bytes: u64) -> bool {
        self.frames.wrapping_sub(other.frames) > frames
            || self.bytes.wrapping_sub(other.bytes) > bytes
    }
}

impl Ring {
    /// An empty ring on the heap.
    #[cfg(test)]
    #[allow(dead_code, reason = "only the model check has no mapping")]
    pub fn boxed() -> Box<Self> {
        let slot = |_| Slot {
            stamp: AtomicU64::new(0),
            header: Default::default(),
            inline: [0; _].into(),
        };
        Box::new(Self {
            data: [0; _].into(),
            slots: std::array::from_fn(slot),
            freed: Default::default(),
            asleep: Default::default(),
            revoked: Default::default(),
        })
    }

    /// Asks to be woken. Either the peer sees this request, or the caller then sees the peer's work.
    pub fn request_wakeup(&self) {
        self.asleep.0.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the reader must be woken for the work that the caller has just done. The flag is
    /// written only if it is set, so that its cache line otherwise stays shared.
    #[inline]
    pub fn take_wakeup_request(&self) -> bool {
        fence(SeqCst);
        self.asleep.0.load(Relaxed) != 0 && self.asleep.0.swap(0, Relaxed) != 0
    }

    /// Revokes all zero-copy payloads. A reader that sees a later change to one also sees the revocation.
    pub fn revoke(&self) {
        self.revoked.0.store(1, Relaxed);
        fence(Release);
    }

    /// Whether everything read from zero-copy payloads so far is as it was sent.
    #[inline]
    pub fn is_intact(&self) -> bool {
        fence(Acquire);
        self.revoked.0.load(Relaxed) == 0
    }

    #[inline]
    fn slot(&self, at: Position, capacity: Capacity) -> &Slot {
        &self.slots[((at.frames & (capacity.slots - 1)) % SLOTS) as usize]
    }

    #[inline]
    fn payload(&self, slot: &Slot, offset: Option<usize>) -> *mut u8 {
        offset.map_or(slot.inline.get().cast(), |offset| {
            self.data.get().cast::<u8>().wrapping_add(offset)
        })
    }
}

#[derive(Default)]
pub struct Writer {
    capacity: Capacity,
    /// How much of the present payload is in the ring.
    written: usize,
    at: Position,
    /// The reader's position, as last loaded.
    freed: Position,
    copier: Copier,
}

impl Writer {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// How many slots have been written.
    #[inline]
    pub fn count(&self) -> u64 {
        self.at.frames
    }

    /// Appends as much of a frame as there is room for, and returns whether the frame is complete.
    /// If it is not, the next call must pass the same frame.
    #[inline]
    pub fn write(&mut self, ring: &Ring, header: &Header, payload: Payload<'_>) -> bool {
        let bytes = match payload {
            Payload::Copied(bytes) => bytes,
            Payload::ZeroCopy(offset) => {
                return self.append(ring, header, &offset.to_ne_bytes(), ZERO_COPY);
            }
        };
        assert!(bytes.len() <= MAX_FRAME_BYTES && bytes.len() == header.len as usize);
        loop {
            let end = bytes.len().min(self.written + self.capacity.part_bytes());
            if !self.append(ring, header, &bytes[self.written..end], 0) {
                return false;
            }
            self.written = if end < bytes.len() { end } else { 0 };
            if self.written == 0 {
                return true;
            }
        }
    }

    /// Whether only a part of a frame has been written.
    #[inline]
    pub fn is_in_mid_frame(&self) -> bool {
        self.written > 0
    }

    /// Whether a payload of `len` bytes passes in one part.
    #[inline]
    pub fn takes_whole(&self, len: usize) -> bool {
        len <= self.capacity.part_bytes()
    }

    /// Fills one slot, if there is room. `bytes` must be one part.
    #[inline]
    pub fn append(&mut self, ring: &Ring, header: &Header, bytes: &[u8], mark: u64) -> bool {
        let capacity = self.capacity;
        let (offset, next) = self.at.step(bytes.len(), capacity);
        if next.leads(self.freed, capacity.slots, capacity.bytes) {
            self.finished(ring);
            if next.leads(self.freed, capacity.slots, capacity.bytes) {
                return false;
            }
        }
        let slot = ring.slot(self.at, capacity);
        // SAFETY: `step` keeps the payload within the slot or, aligned, the data ring. The reader
        // has freed both, and looks at neither before it sees the stamp.
        unsafe {
            self.copier.copy(ring.payload(slot, offset), bytes);
            slot.header.get().write(*header);
        }
        slot.stamp.store(next.frames | mark, Release);
        self.at = next;
        true
    }

    /// Where a later frame will be.
    #[inline]
    pub fn slot_ahead(&self, ring: &Ring, frames: u64) -> *const u8 {
        std::ptr::from_ref(
            ring.slot(Position { frames: self.at.frames + frames, bytes: 0 }, self.capacity),
        )
        .cast()
    }

    /// How many slots the reader has reported as free.
    #[inline]
    pub fn finished(&mut self, ring: &Ring) -> u64 {
        let [frames, bytes] = &ring.freed.0;
        self.freed = Position { frames: frames.load(Acquire), bytes: bytes.load(Acquire) };
        self.freed.frames
    }
}

#[derive(Default)]
pub struct Reader {
    capacity: Capacity,
    /// How much of the present payload has yet to be read. Zero between frames.
    missing: usize,
    at: Position,
    reported: Position,
    /// Whether the writer is waiting to hear that a zero-copy frame has been read.
    must_report: bool,
    /// What `at` and `missing` become when the part that was last peeked at is removed.
    peeked: (Position, usize),
}

impl Reader {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// Where the frame will be that comes this many after the next.
    #[inline]
    pub fn slot_ahead(&self, ring: &Ring, frames: u64) -> *const u8 {
        std::ptr::from_ref(
            ring.slot(Position { frames: self.at.frames + frames, bytes: 0 }, self.capacity),
        )
        .cast()
    }

    /// Shows the next frame, or the next part of one, to `deliver`, if there is one.
    #[inline]
    pub fn read(
        &mut self,
        ring: &Ring,
        deliver: impl FnOnce(&Header, Payload<'_>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let mut header = Header::default();
        let Some(payload) = self.peek(ring, &mut header)? else { return Ok(false) };
        deliver(&header, payload)?;
        self.must_report |= matches!(payload, Payload::ZeroCopy(_));
        self.pop();
        Ok(true)
    }

    /// Returns the next frame's payload, or the next part of that, and writes its header to `header`.
    /// The payload stays valid until it is [popped](Self::pop).
    #[inline]
    pub fn peek<'a>(
        &mut self,
        ring: &'a Ring,
        header: &mut Header,
    ) -> io::Result<Option<Payload<'a>>> {
        let slot = ring.slot(self.at, self.capacity);
        let stamp = slot.stamp.load(Acquire);
        if stamp & !ZERO_COPY != self.at.frames + 1 {
            return Ok(None);
        }
        // SAFETY: the stamp says that the slot is written. The volatile read makes one copy, so
        // the length that is checked is the length that is used.
        *header = bytemuck::cast(unsafe { slot.header.get().cast::<[u64; 6]>().read_volatile() });
        let len = header.len as usize;
        if len > MAX_FRAME_BYTES {
            return Err(too_long(len));
        }
        let is_zero_copy = stamp & ZERO_COPY != 0;
        let rest = if self.missing > 0 { self.missing } else { len };
        let part = rest.min(self.capacity.part_bytes());
        let (offset, next) = self.at.step(if is_zero_copy { 0 } else { part }, self.capacity);
        let start = ring.payload(slot, offset);
        // SAFETY: `step` keeps the payload within the slot or the data ring, and the writer leaves
        // it alone until `report` frees it.
        let payload = unsafe {
            match is_zero_copy {
                true => Payload::ZeroCopy(start.cast::<u64>().read_volatile()),
                false => Payload::Copied(std::slice::from_raw_parts(start, part)),
            }
        };
        self.peeked = (next, if is_zero_copy { 0 } else { rest - part });
        Ok(Some(payload))
    }

    /// Removes what [`peek`](Self::peek) has just returned.
    #[inline]
    pub fn pop(&mut self) {
        (self.at, self.missing) = self.peeked;
    }

    /// Frees what was read, if that is worth a cache miss at the writer. Returns whether it did.
    #[inline]
    pub fn report(&mut self, ring: &Ring) -> bool {
        let due = std::mem::take(&mut self.must_report)
            || self.at.leads(self.reported, self.capacity.slots / 4, self.capacity.bytes / 4);
        if due {
            let [frames, bytes] = &ring.freed.0;
            frames.store(self.at.frames, Release);
            bytes.store(self.at.bytes, Release);
            self.reported = self.at;
        }
        due
    }
}

#[cold]
fn too_long(len: usize) -> io::Error {
    let message = format!("a frame of {len} bytes exceeds the limit of {MAX_FRAME_BYTES}");
    io::Error::new(io::ErrorKind::InvalidData, message)
}
