//! Frames on one connection.

use allrail_net::PolledStream;
use allrail_rail::{LinkId, Sink, Span};
use allrail_wire::{Header, Kind, MAX_PAYLOAD_BYTES};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd};

/// Short frames are read in bulk into a buffer of this size. The rest of a long frame goes straight
/// to its destination.
const STAGING_BYTES: usize = 17 << 10;
/// The most frames in one system call.
const BATCH_FRAMES: usize = 16;
/// A read ends with its frame, so a turn on a helper's thread has several.
const READS_PER_TURN: usize = 4;

pub struct TcpLink {
    stream: PolledStream,
    outgoing: VecDeque<(Header, Span)>,
    /// How much of the first outgoing frame is written.
    written: usize,
    pub watching_writes: bool,
    staging: Box<[u8]>,
    /// How much of `staging` holds the start of a header.
    staged: usize,
    /// A frame whose payload is still arriving, and the destination of its remaining bytes.
    partial: Option<(Header, Span)>,
}

impl TcpLink {
    pub fn new(stream: PolledStream) -> Self {
        let staging = vec![0; STAGING_BYTES].into();
        Self {
            stream,
            outgoing: VecDeque::new(),
            written: 0,
            watching_writes: false,
            staging,
            staged: 0,
            partial: None,
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty() && !self.stream.has_unsent()
    }

    /// Whether the link is in the middle of a long frame, or has one to write.
    pub fn is_streaming(&self) -> bool {
        self.partial.is_some()
            || self
                .outgoing
                .iter()
                .take(BATCH_FRAMES)
                .any(|(_, payload)| payload.len() > STAGING_BYTES)
    }

    pub fn has_unread(&self) -> bool {
        self.stream.has_unread()
    }

    /// # Safety
    /// `payload` must be readable and unchanged until it is reported sent or the link is dropped.
    pub unsafe fn queue(&mut self, header: Header, payload: Span) {
        if header.kind == Kind::Ack as u8 && self.outgoing.len() > 1 {
            // An acknowledgement overtakes all but the first frame, which may be half written.
            self.outgoing.insert(1, (header, payload));
        } else {
            self.outgoing.push_back((header, payload));
        }
    }

    pub fn write(&mut self, id: LinkId, sink: &mut dyn Sink) -> io::Result<bool> {
        let mut slices = SmallVec::<[IoSlice; 2 * BATCH_FRAMES]>::new();
        for (header, payload) in self.outgoing.iter().take(BATCH_FRAMES) {
            // SAFETY: the frame is still queued, so the promise made to `queue` holds.
            slices.extend([
                IoSlice::new(header.as_bytes()),
                IoSlice::new(unsafe { payload.bytes() }),
            ]);
        }
        let mut unwritten = &mut slices[..];
        IoSlice::advance_slices(&mut unwritten, self.written);
        let outcome = self.stream.send(unwritten);
        drop(slices);
        let Some(count) = outcome? else { return Ok(false) };
        self.written += count;
        while let Some((header, payload)) =
            self.outgoing.pop_front_if(|(_, payload)| Header::BYTES + payload.len() <= self.written)
        {
            self.written -= Header::BYTES + payload.len();
            sink.sent(id, &header);
        }
        Ok(true)
    }

    /// Writes once, and reads about as much as that may have written.
    pub fn stream(&mut self, id: LinkId, sink: &mut dyn Sink) -> io::Result<bool> {
        let mut progress = !self.is_flushed() && self.write(id, sink)?;
        for _ in 0..READS_PER_TURN {
            if !self.read(id, sink)? {
                break;
            }
            progress = true;
        }
        Ok(progress)
    }

    pub fn read(&mut self, id: LinkId, sink: &mut dyn Sink) -> io::Result<bool> {
        let progress = self.read_once(id, sink)?;
        // Data that TLS has already decrypted does not make the socket readable, so read all of it now.
        while self.has_unread() && self.read_once(id, sink)? {}
        Ok(progress)
    }

    fn read_once(&mut self, id: LinkId, sink: &mut dyn Sink) -> io::Result<bool> {
        let room = &mut self.staging[self.staged..];
        let outcome = match self.partial {
            None => self.stream.receive(&mut [IoSliceMut::new(room)]),
            Some((_, missing)) => {
                // SAFETY: the sink gave this span to the link until `landed`.
                let missing = IoSliceMut::new(unsafe { missing.bytes_mut() });
                // Read no further than the next header, since a long frame is usually followed by another.
                self.stream.receive(&mut [missing, IoSliceMut::new(&mut room[..Header::BYTES])])
            }
        };
        let Some(mut count) = outcome? else { return Ok(false) };
        if let Some((header, missing)) = self.partial.take() {
            if count < missing.len() {
                self.partial = Some((header, missing.slice(count..missing.len())));
                sink.heard(id);
                return Ok(true);
            }
            count -= missing.len();
            sink.landed(id, &header);
        }
        self.deliver(id, self.staged + count, sink)?;
        Ok(true)
    }

    /// Hands over the frames in the first `end` bytes of the staging area.
    fn deliver(&mut self, id: LinkId, end: usize, sink: &mut dyn Sink) -> io::Result<()> {
        let mut rest = &self.staging[..end];
        while let Some(header) = Header::read(rest) {
            let len = header.len as usize;
            if len > MAX_PAYLOAD_BYTES {
                let message =
                    format!("a frame of {len} bytes exceeds the limit of {MAX_PAYLOAD_BYTES}");
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
            let body = &rest[Header::BYTES..];
            if let Some((payload, after)) = body.split_at_checked(len) {
                sink.frame(id, &header, payload);
                rest = after;
            } else {
                let room = sink.place(id, &header);
                // SAFETY: the sink gave this span to the link until `landed`.
                unsafe { room.slice(0..body.len()).bytes_mut() }.copy_from_slice(body);
                self.partial = Some((header, room.slice(body.len()..len)));
                rest = &[];
            }
        }
        self.staged = rest.len();
        self.staging.copy_within(end - self.staged..end, 0);
        Ok(())
    }
}

impl AsFd for TcpLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
