//! The sending half of a link.

use super::Rings;
use crate::arena::Arena;
use crate::ring::{Capacity, Payload, Writer};
use crate::socket;
use allrail_rail::{LinkId, Offered, Sink, Span};
use allrail_wire::Header;
use std::collections::VecDeque;

/// A shorter payload is always copied: that costs less than waiting until the peer has read it.
const LEAST_ZERO_COPY_BYTES: usize = 96 << 10;
/// A buffer of up to this size is always copied. Sent zero-copy, it would stay in the reader's cache. The
/// owner's next write would then take every cache line back, which costs more than the copy.
const CACHED_BYTES: usize = 32 << 20;

pub struct Sender {
    writer: Writer,
    backlog: VecDeque<(Header, Span)>,
    /// The zero-copy frames that the peer has yet to read, each with the writer's count after it.
    zero_copy: VecDeque<(u64, Header)>,
    has_sent_arena: bool,
    /// Whether this end has written to the ring since it last made sure that the peer is awake.
    pub has_written: bool,
}

impl Sender {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            writer: Writer::new(capacity),
            backlog: VecDeque::new(),
            zero_copy: VecDeque::new(),
            has_sent_arena: false,
            has_written: false,
        }
    }

    /// # Safety
    /// As for [`ShmLink::post`](super::ShmLink::post).
    #[inline]
    pub unsafe fn post(
        &mut self,
        rings: &Rings,
        header: &Header,
        payload: Span,
        arena: &Arena,
        wait: bool,
    ) -> bool {
        let may_write = !wait && self.backlog.is_empty();
        // SAFETY: the caller's promise.
        let written = may_write.then(|| unsafe { self.write(rings, header, payload, arena) });
        written.flatten().unwrap_or_else(|| {
            self.backlog.push_back((*header, payload));
            false
        })
    }

    #[inline]
    pub fn offer(&mut self, rings: &Rings, header: &Header, payload: &[u8]) -> Offered {
        if !self.backlog.is_empty() || !self.writer.takes_whole(payload.len()) {
            return Offered::Refused;
        }
        match self.writer.append(rings.outgoing(), header, payload, 0) {
            true => Offered::Sent,
            false => Offered::Full,
        }
    }

    #[inline]
    pub fn wake_peer(&mut self, rings: &Rings) {
        rings.ring_doorbell();
        // A sender that runs ahead of its peer then does not wait for each slot's cache line.
        allrail_copy::prefetch_for_write(self.writer.slot_ahead(rings.outgoing(), 2));
    }

    /// The length of the longest of the next few frames that wait for a flush. Zero if a flush has
    /// other work.
    pub fn next_frame_bytes(&self) -> Option<usize> {
        let lengths = self.backlog.iter().take(4).map(|(_, payload)| payload.len());
        lengths.max().or((self.has_written || self.has_lent_memory()).then_some(0))
    }

    pub fn has_lent_memory(&self) -> bool {
        !self.zero_copy.is_empty()
    }

    pub fn flush(&mut self, rings: &Rings, id: LinkId, sink: &mut dyn Sink, arena: &Arena) -> bool {
        let before = self.writer.count();
        while let Some(&(header, payload)) = self.backlog.front() {
            // SAFETY: the frame is still queued, so the promise made to `post` holds.
            let Some(is_sent) = (unsafe { self.write(rings, &header, payload, arena) }) else {
                break;
            };
            self.backlog.pop_front();
            if is_sent {
                sink.sent(id, &header);
            }
        }
        if std::mem::take(&mut self.has_written) {
            self.wake_peer(rings);
        }
        self.reclaim(rings, id, sink) || self.writer.count() > before
    }

    /// Reports as sent the zero-copy frames that the peer has read. Returns whether there were any.
    pub fn reclaim(&mut self, rings: &Rings, id: LinkId, sink: &mut dyn Sink) -> bool {
        let before = self.zero_copy.len();
        let finished = if before == 0 { 0 } else { self.writer.finished(rings.outgoing()) };
        while let Some((_, header)) = self.zero_copy.pop_front_if(|(count, _)| *count <= finished) {
            sink.sent(id, &header);
        }
        self.zero_copy.len() < before
    }

    pub fn backlogged(&self) -> bool {
        !self.backlog.is_empty() || !self.zero_copy.is_empty()
    }

    /// Returns whether the payload was copied, or `None` if the ring is full.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline]
    unsafe fn write(
        &mut self,
        rings: &Rings,
        header: &Header,
        memory: Span,
        arena: &Arena,
    ) -> Option<bool> {
        let copies = memory.len() < LEAST_ZERO_COPY_BYTES || self.writer.is_in_mid_frame();
        let offset = if copies { None } else { self.zero_copy_offset(rings, memory, arena) };
        // SAFETY: the caller's promise.
        let payload = offset.map_or(Payload::Copied(unsafe { memory.bytes() }), Payload::ZeroCopy);
        let before = self.writer.count();
        let is_whole = self.writer.write(rings.outgoing(), header, payload);
        self.has_written |= self.writer.count() > before;
        if is_whole && offset.is_some() {
            self.zero_copy.push_back((self.writer.count(), *header));
        }
        is_whole.then_some(offset.is_none())
    }

    /// The offset of `memory` in the arena, if it should go zero-copy. Sends the arena to the peer once.
    fn zero_copy_offset(&mut self, rings: &Rings, memory: Span, arena: &Arena) -> Option<u64> {
        let (offset, _) = arena.locate(memory).filter(|&(_, whole)| whole > CACHED_BYTES)?;
        if !self.has_sent_arena {
            socket::send_file(&rings.socket, arena.file.get()?).ok()?;
            self.has_sent_arena = true;
        }
        Some(offset)
    }
}
