//! The receiving half of a link.

use super::Rings;
use crate::arena::PeerArena;
use crate::ring::{Capacity, Payload, Reader};
use crate::socket;
use allrail_rail::{LinkId, Peeked, Sink, Span};
use allrail_wire::Header;
use std::io::{self, ErrorKind};

pub struct Receiver {
    pub reader: Reader,
    /// A frame that arrives in parts, and the destination of its remaining bytes.
    partial: Option<(Header, Span)>,
    /// A private copy of the header that was last peeked at, which the peer cannot change.
    peeked: Header,
    pub doorbell: Doorbell,
}

/// What has come on the link's socket.
#[derive(Default)]
pub struct Doorbell {
    peer_arena: Option<PeerArena>,
    pub hung_up: bool,
}

impl Doorbell {
    /// Reads the socket. Returns whether the peer had written to it.
    pub fn answer(&mut self, rings: &Rings) -> bool {
        match socket::receive(&rings.socket, &mut [0; 64]) {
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
    fn peer_arena(&mut self, rings: &Rings) -> io::Result<&mut PeerArena> {
        while self.peer_arena.is_none() && self.answer(rings) {}
        let missing = || io::Error::other("its buffers did not come: is `ulimit -n` too low?");
        self.peer_arena.as_mut().ok_or_else(missing)
    }
}

impl Receiver {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            reader: Reader::new(capacity),
            partial: None,
            peeked: Header::default(),
            doorbell: Doorbell::default(),
        }
    }

    /// Delivers the next frame, or its next part. Returns whether there was one.
    #[inline]
    pub fn receive(&mut self, rings: &Rings, id: LinkId, sink: &mut dyn Sink) -> io::Result<bool> {
        let ring = rings.incoming();
        let deliver = |header: &Header, payload: Payload<'_>| {
            match payload {
                Payload::Copied(bytes)
                    if bytes.len() == header.len as usize && self.partial.is_none() =>
                {
                    sink.frame(id, header, bytes)
                }
                Payload::Copied(part) => copy_part(&mut self.partial, id, header, part, sink)?,
                Payload::ZeroCopy(offset) if ring.is_intact() => {
                    let bytes =
                        self.doorbell.peer_arena(rings)?.view(offset, header.len as usize)?;
                    sink.lent(id, header, bytes, &|| ring.is_intact());
                }
                // The sender has revoked the payload, and knows that it has not arrived.
                Payload::ZeroCopy(_) => {}
            }
            Ok(())
        };
        let has_read = self.reader.read(ring, deliver)?;
        if has_read {
            self.report(rings);
        }
        Ok(has_read)
    }

    /// Frees what was read, if that is due.
    #[inline]
    pub fn report(&mut self, rings: &Rings) {
        if self.reader.report(rings.incoming()) {
            rings.ring_doorbell();
        }
    }

    #[inline]
    pub fn peek<'a>(&'a mut self, rings: &'a Rings) -> Peeked<'a> {
        match self.reader.peek(rings.incoming(), &mut self.peeked) {
            Ok(None) => Peeked::Nothing,
            Ok(Some(Payload::Copied(bytes)))
                if bytes.len() == self.peeked.len as usize && self.partial.is_none() =>
            {
                Peeked::Frame(&self.peeked, bytes)
            }
            _ => Peeked::Other,
        }
    }

    /// The length of the frame that has come, if one has.
    pub fn next_frame_bytes(&mut self, rings: &Rings) -> Option<usize> {
        let has_frame = !matches!(self.peek(rings), Peeked::Nothing);
        has_frame.then_some(self.peeked.len as usize)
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
