//! One link: two rings, and a socket that serves as their doorbell.

mod receiver;
mod sender;

use crate::arena::Arena;
use crate::memory::Mapping;
use crate::ring::{Capacity, Ring};
use allrail_rail::{DirectLink, LinkId, Offered, Peeked, Sink, Span};
use allrail_wire::Header;
use receiver::Receiver;
use rustix::net::SendFlags;
use sender::Sender;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// A frame of this length is worth a helper's thread.
pub const LONG_BYTES: usize = 32 << 10;
/// The most frames that a turn on a helper's thread delivers. That is about a ring's worth.
const FRAMES_PER_TURN: usize = 8;

pub struct ShmLink {
    rings: Rings,
    sender: Sender,
    receiver: Receiver,
}

/// What the two halves of a link share.
pub struct Rings {
    /// Wakes either end. A sender's arena also travels on it, before its first zero-copy frame.
    socket: UnixStream,
    memory: Mapping,
    /// Which ring this end writes. It reads the other.
    side: usize,
}

impl Rings {
    #[inline]
    fn outgoing(&self) -> &Ring {
        self.memory.ring(self.side)
    }

    #[inline]
    fn incoming(&self) -> &Ring {
        self.memory.ring(1 - self.side)
    }

    #[inline]
    fn ring_doorbell(&self) {
        if self.outgoing().take_wakeup_request() {
            // Errors do not matter: a full socket already holds a wake-up, and reading finds a closed one.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
    }
}

/// One direction of a link. The two can run on different threads.
pub enum Half<'a> {
    Sending(&'a mut Sender, &'a Rings),
    Receiving(&'a mut Receiver, &'a Rings),
}

impl Half<'_> {
    /// The length of the frame that this half would handle next, if it has one.
    pub fn next_frame_bytes(&mut self) -> Option<usize> {
        match self {
            Self::Sending(sender, _) => sender.next_frame_bytes(),
            Self::Receiving(receiver, rings) => receiver.next_frame_bytes(rings),
        }
    }

    /// Moves about a ring's worth of frames. Returns whether there were any.
    pub fn take_turn(
        &mut self,
        id: LinkId,
        sink: &mut dyn Sink,
        arena: &Arena,
    ) -> io::Result<bool> {
        match self {
            Self::Sending(sender, rings) => Ok(sender.flush(rings, id, sink, arena)),
            Self::Receiving(receiver, rings) => {
                let mut frames = 0;
                while frames < FRAMES_PER_TURN && receiver.receive(rings, id, sink)? {
                    frames += 1;
                }
                Ok(frames > 0)
            }
        }
    }
}

impl ShmLink {
    pub fn new(socket: UnixStream, memory: Mapping, side: usize, capacity: Capacity) -> Self {
        Self {
            rings: Rings { socket, memory, side },
            sender: Sender::new(capacity),
            receiver: Receiver::new(capacity),
        }
    }

    pub fn halves(&mut self) -> [Half<'_>; 2] {
        [
            Half::Sending(&mut self.sender, &self.rings),
            Half::Receiving(&mut self.receiver, &self.rings),
        ]
    }

    /// Returns whether the frame was copied into the ring at once, which is not tried if it is to
    /// `wait` for a flush.
    ///
    /// # Safety
    /// `payload` must be readable and unchanged until it is sent or the link is dropped.
    #[inline]
    pub unsafe fn post(
        &mut self,
        header: &Header,
        payload: Span,
        arena: &Arena,
        wait: bool,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.sender.post(&self.rings, header, payload, arena, wait) }
    }

    #[inline]
    pub fn flush(&mut self, id: LinkId, sink: &mut dyn Sink, arena: &Arena) -> bool {
        if self.sender.has_written {
            self.prefetch_answer();
        }
        self.sender.flush(&self.rings, id, sink, arena)
    }

    pub fn backlogged(&self) -> bool {
        self.sender.backlogged()
    }

    /// Delivers at most one frame. The next may belong to a call that has not been made yet, and is
    /// better left in the ring than copied out.
    #[inline]
    pub fn receive(&mut self, id: LinkId, sink: &mut dyn Sink) -> io::Result<bool> {
        if self.receiver.receive(&self.rings, id, sink)? {
            Ok(true)
        } else if self.receiver.doorbell.hung_up && !self.sender.reclaim(&self.rings, id, sink) {
            Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed its shared memory"))
        } else {
            Ok(self.receiver.doorbell.hung_up)
        }
    }

    /// Asks the peer for a wake-up, then polls once more. Returns whether there was work after all.
    pub fn arm(&mut self, id: LinkId, sink: &mut dyn Sink, arena: &Arena) -> io::Result<bool> {
        self.rings.incoming().request_wakeup();
        Ok(self.flush(id, sink, arena) | self.receive(id, sink)?)
    }

    pub fn answer_doorbell(&mut self) {
        self.receiver.doorbell.answer(&self.rings);
    }

    /// Waking the peer waits for this end's writes to become visible. This fetches its answer meanwhile.
    #[inline]
    fn prefetch_answer(&self) {
        allrail_copy::prefetch(self.receiver.reader.slot_ahead(self.rings.incoming(), 0), 1);
    }
}

impl DirectLink for ShmLink {
    fn offer(&mut self, header: &Header, payload: &[u8]) -> Offered {
        self.sender.offer(&self.rings, header, payload)
    }

    #[inline]
    fn wake_peer(&mut self) {
        self.prefetch_answer();
        self.sender.wake_peer(&self.rings);
    }

    fn peek(&mut self) -> Peeked<'_> {
        self.receiver.peek(&self.rings)
    }

    fn pop(&mut self) {
        self.receiver.reader.pop();
        self.receiver.report(&self.rings);
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        if self.sender.has_lent_memory() {
            self.rings.outgoing().revoke();
        }
    }
}

impl AsFd for ShmLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.rings.socket.as_fd()
    }
}
