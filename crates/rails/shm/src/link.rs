//! One link: two rings, and a socket that serves as their doorbell.

use crate::arena::{Arena, PeerArena};
use crate::memory::Mapping;
use crate::ring::{Capacity, Payload, Reader, Writer};
use crate::socket;
use allrail_rail::{DirectLink, LinkId, Offered, Peeked, Sink, Span};
use allrail_wire::Header;
use rustix::net::SendFlags;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// A shorter payload is always copied: that costs less than waiting until the peer has read it.
const LEAST_ZERO_COPY_BYTES: usize = 96 << 10;
/// A buffer of up to this size is always copied. Sent zero-copy, it would stay in the reader's cache. The
/// owner's next write would then take every cache line back, which costs more than the copy.
const CACHED_BYTES: usize = 32 << 20;

pub struct ShmLink {
    doorbell: Doorbell,
    memory: Mapping,
    /// Which ring this end writes. It reads the other.
    side: usize,
    writer: Writer,
    reader: Reader,
    /// A frame that arrives in parts, and the destination of its remaining bytes.
    partial: Option<(Header, Span)>,
    backlog: VecDeque<(Header, Span)>,
    /// The zero-copy frames that the peer has yet to read, each with the writer's count after it.
    zero_copy: VecDeque<(u64, Header)>,
    has_sent_arena: bool,
    /// Whether this end has written to the ring since it last made sure that the peer is awake.
    has_written: bool,
    /// A private copy of the header that was last peeked at, which the peer cannot change.
    peeked: Header,
}

/// The socket that wakes this end. The peer's arena also arrives on it, before the first zero-copy frame.
struct Doorbell {
    socket: UnixStream,
    peer_arena: Option<PeerArena>,
    hung_up: bool,
}

impl Doorbell {
    /// Reads the socket. Returns whether the peer had written to it.
    fn answer(&mut self) -> bool {
        match socket::receive(&self.socket, &mut [0; 64]) {
            Ok((1.., file)) => {
                self.peer_arena = self.peer_arena.take().or(file.map(PeerArena::new));
                return true;
            }
            Err(cause)
                if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => self.hung_up = true,
        }
        false
    }

    #[inline]
    fn peer_arena(&mut self) -> io::Result<&mut PeerArena> {
        while self.peer_arena.is_none() && self.answer() {}
        let missing = || io::Error::other("its buffers did not come: is `ulimit -n` too low?");
        self.peer_arena.as_mut().ok_or_else(missing)
    }
}

impl ShmLink {
    pub fn new(socket: UnixStream, memory: Mapping, side: usize, capacity: Capacity) -> Self {
        let doorbell = Doorbell { socket, peer_arena: None, hung_up: false };
        Self {
            doorbell,
            memory,
            side,
            writer: Writer::new(capacity),
            reader: Reader::new(capacity),
            partial: None,
            backlog: VecDeque::new(),
            zero_copy: VecDeque::new(),
            has_sent_arena: false,
            has_written: false,
            peeked: Header::default(),
        }
    }

    /// Returns whether the frame was copied into the ring at once.
    ///
    /// # Safety
    /// `payload` must be readable and unchanged until it is sent or the link is dropped.
    #[inline]
    pub unsafe fn post(&mut self, header: &Header, payload: Span, arena: &Arena) -> bool {
        // SAFETY: the caller's promise.
        let written =
            self.backlog.is_empty().then(|| unsafe { self.write(header, payload, arena) });
        written.flatten().unwrap_or_else(|| {
            self.backlog.push_back((*header, payload));
            false
        })
    }

    pub fn flush(&mut self, id: LinkId, sink: &mut dyn Sink, arena: &Arena) -> bool {
        let before = self.writer.count();
        while let Some(&(header, payload)) = self.backlog.front() {
            // SAFETY: the frame is still queued, so the promise made to `post` holds.
            let Some(is_sent) = (unsafe { self.write(&header, payload, arena) }) else { break };
            self.backlog.pop_front();
            if is_sent {
                sink.sent(id, &header);
            }
        }
        if std::mem::take(&mut self.has_written) {
            DirectLink::wake_peer(self);
        }
        self.reclaim(id, sink) || self.writer.count() > before
    }

    /// Reports as sent the zero-copy frames that the peer has read. Returns whether there were any.
    fn reclaim(&mut self, id: LinkId, sink: &mut dyn Sink) -> bool {
        let before = self.zero_copy.len();
        let finished =
            if before == 0 { 0 } else { self.writer.finished(self.memory.ring(self.side)) };
        while let Some((_, header)) = self.zero_copy.pop_front_if(|(count, _)| *count <= finished) {
            sink.sent(id, &header);
        }
        self.zero_copy.len() < before
    }

    pub fn backlogged(&self) -> bool {
        !self.backlog.is_empty() || !self.zero_copy.is_empty()
    }

    /// Delivers at most one frame. The next may belong to a call that has not been made yet, and is
    /// better left in the ring than copied out.
    #[inline]
    pub fn receive(&mut self, id: LinkId, sink: &mut dyn Sink) -> io::Result<bool> {
        let ring = self.memory.ring(1 - self.side);
        let deliver = |header: &Header, payload: Payload<'_>| {
            match payload {
                Payload::Copied(bytes)
                    if bytes.len() == header.len as usize && self.partial.is_none() =>
                {
                    sink.frame(id, header, bytes)
                }
                Payload::Copied(part) => copy_part(&mut self.partial, id, header, part, sink)?,
                Payload::ZeroCopy(offset) if ring.is_intact() => {
                    let bytes = self.doorbell.peer_arena()?.view(offset, header.len as usize)?;
                    sink.lent(id, header, bytes, &|| ring.is_intact());
                }
                // The sender has revoked the payload, and knows that it has not arrived.
                Payload::ZeroCopy(_) => {}
            }
            Ok(())
        };
        if !self.reader.read(ring, deliver)? {
            return match self.doorbell.hung_up && !self.reclaim(id, sink) {
                true => {
                    Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed its shared memory"))
                }
                false => Ok(self.doorbell.hung_up),
            };
        }
        if self.reader.report(ring) {
            self.ring_doorbell();
        }
        Ok(true)
    }

    /// Asks the peer for a wake-up, then polls once more. Returns whether there was work after all.
    pub fn arm(&mut self, id: LinkId, sink: &mut dyn Sink, arena: &Arena) -> io::Result<bool> {
        self.memory.ring(1 - self.side).request_wakeup();
        Ok(self.flush(id, sink, arena) | self.receive(id, sink)?)
    }

    pub fn answer_doorbell(&mut self) {
        self.doorbell.answer();
    }

    /// Returns whether the payload was copied, or `None` if the ring is full.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline]
    unsafe fn write(&mut self, header: &Header, memory: Span, arena: &Arena) -> Option<bool> {
        let copies = memory.len() < LEAST_ZERO_COPY_BYTES || self.writer.is_in_mid_frame();
        let offset = if copies { None } else { self.zero_copy_offset(memory, arena) };
        // SAFETY: the caller's promise.
        let payload = offset.map_or(Payload::Copied(unsafe { memory.bytes() }), Payload::ZeroCopy);
        let before = self.writer.count();
        let is_whole = self.writer.write(self.memory.ring(self.side), header, payload);
        self.has_written |= self.writer.count() > before;
        if is_whole && offset.is_some() {
            self.zero_copy.push_back((self.writer.count(), *header));
        }
        is_whole.then_some(offset.is_none())
    }

    /// The offset of `memory` in the arena, if it should go zero-copy. Sends the arena to the peer once.
    fn zero_copy_offset(&mut self, memory: Span, arena: &Arena) -> Option<u64> {
        let (offset, _) = arena.locate(memory).filter(|&(_, whole)| whole > CACHED_BYTES)?;
        if !self.has_sent_arena {
            socket::send_file(&self.doorbell.socket, arena.file.get()?).ok()?;
            self.has_sent_arena = true;
        }
        Some(offset)
    }

    #[inline]
    fn ring_doorbell(&self) {
        if self.memory.ring(self.side).take_wakeup_request() {
            // Errors do not matter: a full socket already holds a wake-up, and reading finds a closed one.
            let _ = rustix::net::send(&self.doorbell.socket, &[0], SendFlags::NOSIGNAL);
        }
    }
}

impl DirectLink for ShmLink {
    fn offer(&mut self, header: &Header, payload: &[u8]) -> Offered {
        if !self.backlog.is_empty() || !self.writer.takes_whole(payload.len()) {
            return Offered::Refused;
        }
        match self.writer.append(self.memory.ring(self.side), header, payload, 0) {
            true => Offered::Sent,
            false => Offered::Full,
        }
    }

    #[inline]
    fn wake_peer(&mut self) {
        // Waking waits for this end's writes to become visible. Fetch the peer's answer meanwhile.
        allrail_copy::prefetch(self.reader.slot_ahead(self.memory.ring(1 - self.side), 0), 1);
        self.ring_doorbell();
        // A sender that runs ahead of its peer then does not wait for each slot's cache line.
        allrail_copy::prefetch_for_write(self.writer.slot_ahead(self.memory.ring(self.side), 2));
    }

    fn peek(&mut self) -> Peeked<'_> {
        match self.reader.peek(self.memory.ring(1 - self.side), &mut self.peeked) {
            Ok(None) => Peeked::Nothing,
            Ok(Some(Payload::Copied(bytes)))
                if bytes.len() == self.peeked.len as usize && self.partial.is_none() =>
            {
                Peeked::Frame(&self.peeked, bytes)
            }
            _ => Peeked::Other,
        }
    }

    fn pop(&mut self) {
        self.reader.pop();
        if self.reader.report(self.memory.ring(1 - self.side)) {
            self.ring_doorbell();
        }
    }
}

/// Copies one part of a payload to where the sink wants it.
#[cold]
fn copy_part(
    partial: &mut Option<(Header, Span)>,
    id: LinkId,
    header: &Header,
    part: &[u8],
    sink: &mut dyn Sink,
) -> io::Result<()> {
    let (header, room) = partial.take().unwrap_or_else(|| (*header, sink.place(id, header)));
    if part.len() > room.len() {
        return Err(io::Error::new(ErrorKind::InvalidData, "a frame inside another"));
    }
    // SAFETY: the sink gave this span to the link until `landed`.
    unsafe { allrail_copy::copy(room.start(), part) };
    if part.len() == room.len() {
        sink.landed(id, &header);
    } else {
        *partial = Some((header, room.slice(part.len()..room.len())));
    }
    Ok(())
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        if !self.zero_copy.is_empty() {
            self.memory.ring(self.side).revoke();
        }
    }
}

impl AsFd for ShmLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.socket.as_fd()
    }
}
