//! The sending half of a link.

use crate::connection::{Connection, Kind, MAX_ANNOUNCED, SHORT_BYTES, Target, invalid};
use crate::pool::{Pool, SLOT_BYTES, Slot};
use crate::verbs::{Region, WorkRequest};
use allrail_rail::{LinkId, Sink, Span};
use allrail_wire::Header;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

/// A long frame that has a target and a source.
struct Write {
    region: Arc<Region>,
    /// Set if the payload was copied.
    slot: Option<Slot>,
    /// What is left to request, and where that goes.
    rest: Span,
    target: Target,
}

#[derive(Default)]
pub struct Sender {
    /// Acknowledgements overtake the other frames.
    acknowledgements: VecDeque<Header>,
    /// A short frame waits for the long ones before it, which keeps the order.
    frames: VecDeque<(Header, Span)>,
    /// How many frames at the front of `frames` are announced or are too short to need that.
    passed: usize,
    /// How many of those are announced.
    announced: usize,
    targets: VecDeque<Target>,
    /// The first frame's write, if it takes several requests and only some are made.
    begun: Option<Write>,
    /// The writes in flight, each with the mark after which the device has finished with it.
    writes: VecDeque<(u64, Write)>,
    unreported: VecDeque<(u64, Header)>,
}

impl Sender {
    /// # Safety
    /// `payload` must be readable and unchanged until it is reported sent or the link is dropped.
    pub unsafe fn queue(&mut self, header: Header, payload: Span) {
        if header.kind == allrail_wire::Kind::Ack as u8 && payload.is_empty() {
            self.acknowledgements.push_back(header);
        } else {
            self.frames.push_back((header, payload));
        }
    }

    pub fn is_busy(&self) -> bool {
        !(self.acknowledgements.is_empty() && self.frames.is_empty() && self.unreported.is_empty())
    }

    pub fn granted(&mut self, targets: &[u8]) -> io::Result<()> {
        self.targets.extend(
            targets.chunks_exact(size_of::<Target>()).map(bytemuck::pod_read_unaligned::<Target>),
        );
        if self.targets.len() > self.announced {
            return Err(invalid("a place for a frame that was never announced"));
        }
        Ok(())
    }

    /// Releases the regions and slots of the writes that have completed.
    pub fn free(&mut self, connection: &Connection) {
        while self.writes.pop_front_if(|(mark, _)| connection.is_done(*mark)).is_some() {}
    }

    /// Reports as sent the frames whose memory the device has finished with. Returns whether there
    /// were any.
    pub fn report(&mut self, connection: &Connection, id: LinkId, sink: &mut dyn Sink) -> bool {
        let before = self.unreported.len();
        while let Some((_, header)) =
            self.unreported.pop_front_if(|(mark, _)| connection.is_done(*mark))
        {
            sink.sent(id, &header);
        }
        self.unreported.len() < before
    }

    /// Adds to `connection` every frame for which there is queue space, credit and a target.
    pub fn send(
        &mut self,
        connection: &mut Connection,
        pool: &mut Pool,
        id: LinkId,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        while let Some(header) = self.acknowledgements.pop_front_if(|_| connection.can_send()) {
            connection.send(Kind::Frame, [header.as_bytes(), &[]]);
            sink.sent(id, &header);
        }
        while let Some(&(header, payload)) = self.frames.front().filter(|_| connection.can_send()) {
            let mark = if payload.len() <= SHORT_BYTES {
                // SAFETY: the frame is still queued, so the promise made to `queue` holds.
                connection.send(Kind::Frame, [header.as_bytes(), unsafe { payload.bytes() }]);
                pool.usage.copied_bytes += payload.len() as u64;
                0
            } else if let Some(mark) = self.write(payload, connection, pool)? {
                mark
            } else {
                break;
            };
            self.frames.pop_front();
            self.passed = self.passed.saturating_sub(1);
            self.unreported.push_back((mark, header));
        }
        self.announce(connection)
    }

    /// Continues writing the first frame. Once all its requests are made, returns the mark after
    /// which `payload` is free.
    fn write(
        &mut self,
        payload: Span,
        connection: &mut Connection,
        pool: &mut Pool,
    ) -> io::Result<Option<u64>> {
        let Some(&target) = self.targets.front() else { return Ok(None) };
        if target.len as usize != payload.len() {
            return Err(invalid("a place of the wrong size"));
        }
        let Some(mut write) = self.begun.take().or_else(|| self.source(payload, target, pool))
        else {
            return Ok(None);
        };
        while !write.rest.is_empty() {
            if connection.room() == 0 {
                self.begun = Some(write);
                return Ok(None);
            }
            let all = write.rest.len();
            let len = write.rest.len().min(connection.message_bytes);
            let source = write.region.part(write.rest.slice(0..len));
            let Target { address, key, .. } = write.target;
            let number = (len == all).then(|| connection.spend_credit(Kind::Written));
            // SAFETY: `write` keeps the region and any slot. The payload is not reported sent while in use.
            unsafe { connection.request(WorkRequest::Write(source, address, key, number)) };
            write.rest = write.rest.slice(len..all);
            write.target.address = address.wrapping_add(len as u64);
        }
        self.targets.pop_front();
        self.announced -= 1;
        let mark = connection.mark();
        let copied = write.slot.is_some();
        self.writes.push_back((mark, write));
        Ok(Some(if copied { 0 } else { mark }))
    }

    /// Finds registered memory to write `payload` from, copying it to a slot if necessary. That happens
    /// only once it has a target, so that no slot is held while waiting for the peer's program.
    fn source(&self, payload: Span, target: Target, pool: &mut Pool) -> Option<Write> {
        if let Some(region) = pool.buffers.containing(payload) {
            return Some(Write { region, slot: None, rest: payload, target });
        }
        let held = self.writes.iter().filter(|(_, write)| write.slot.is_some()).count();
        let slot = pool.outgoing.can_spare(held).then(|| pool.outgoing.take())??;
        let rest = slot.region.span.slice(0..payload.len());
        // SAFETY: the slot was free, and the promise made to `queue` holds.
        unsafe { rest.bytes_mut().copy_from_slice(payload.bytes()) };
        pool.usage.copied_bytes += payload.len() as u64;
        Some(Write { region: slot.region.clone(), slot: Some(slot), rest, target })
    }

    fn announce(&mut self, connection: &mut Connection) -> io::Result<()> {
        // While enough frames are announced already, collect more for a single message.
        if self.passed == self.frames.len()
            || self.announced > MAX_ANNOUNCED / 2
            || !connection.can_send()
        {
            return Ok(());
        }
        let mut headers = Vec::new();
        while let Some((header, payload)) =
            self.frames.get(self.passed).filter(|_| self.announced < MAX_ANNOUNCED)
        {
            if payload.len() > SLOT_BYTES {
                return Err(io::Error::other("a frame is too long for RDMA"));
            } else if payload.len() > SHORT_BYTES {
                headers.extend_from_slice(header.as_bytes());
                self.announced += 1;
            }
            self.passed += 1;
        }
        if !headers.is_empty() {
            connection.send(Kind::Announce, [&headers, &[]]);
        }
        Ok(())
    }
}
