//! The sending half of a link.

use crate::connection::{Connection, Kind, SHORT_BYTES, Target, invalid};
use crate::pool::{Pool, SLOT_BYTES, Slot};
use crate::runs::{FrameList, MAX_ANNOUNCED, MAX_RUN, run_length};
use crate::verbs::{Region, WorkRequest};
use allrail_rail::{LinkId, Sink, Span, in_parallel};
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
    ends_run: bool,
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
    /// The first long frames have a write that is ready, and the next ones only a target.
    ready: VecDeque<Write>,
    targets: VecDeque<(Target, bool)>,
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
        self.targets.extend(FrameList::read(targets)?);
        if self.ready.len() + self.targets.len() > self.announced {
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
        // This goes first, so that the grant can come back while the writes are on the wire.
        self.announce(connection)?;
        self.find_sources(connection, pool, sink)?;
        while let Some(&(header, payload)) = self.frames.front().filter(|_| connection.can_send()) {
            let mark = if payload.len() <= SHORT_BYTES {
                // SAFETY: the frame is still queued, so the promise made to `queue` holds.
                connection.send(Kind::Frame, [header.as_bytes(), unsafe { payload.bytes() }]);
                pool.usage.copied_bytes += payload.len() as u64;
                0
            } else if let Some(mark) = self.write(connection) {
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
    /// which its payload is free.
    fn write(&mut self, connection: &mut Connection) -> Option<u64> {
        let write = self.ready.front_mut()?;
        while !write.rest.is_empty() {
            // The rest of the queue is for grants and acknowledgements.
            if connection.room() <= connection.depth / 4 {
                return None;
            }
            let all = write.rest.len();
            let len = write.rest.len().min(connection.message_bytes);
            let source = write.region.part(write.rest.slice(0..len));
            let Target { address, key, .. } = write.target;
            let number =
                (len == all && write.ends_run).then(|| connection.spend_credit(Kind::Written));
            // SAFETY: `write` keeps the region and any slot. The payload is not reported sent while in use.
            unsafe { connection.request(WorkRequest::Write(source, address, key, number)) };
            write.rest = write.rest.slice(len..all);
            write.target.address = address.wrapping_add(len as u64);
        }
        let write = self.ready.pop_front()?;
        self.announced -= 1;
        // A completion may cost an interrupt. One for each half of the writes keeps the queue filled.
        let is_halfway = (self.writes.len() + 1).is_multiple_of(connection.frames_in_flight / 4);
        let mark = if self.ready.is_empty() || is_halfway {
            connection.mark()
        } else {
            connection.position()
        };
        let copied = write.slot.is_some();
        self.writes.push_back((mark, write));
        Some(if copied { 0 } else { mark })
    }

    /// Finds registered memory to write the granted frames from, and copies to slots those that have
    /// none. So no slot is held while waiting for the peer's program.
    ///
    /// Only half of the frames in flight are written at once, since a message waits behind them all.
    fn find_sources(
        &mut self,
        connection: &Connection,
        pool: &mut Pool,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        let begun = || self.ready.iter().chain(self.writes.iter().map(|(_, write)| write));
        let room = (connection.frames_in_flight / 2).saturating_sub(begun().count());
        let room = room.min(self.targets.len());
        if room == 0 {
            return Ok(());
        }
        let held = begun().filter(|write| write.slot.is_some()).count();
        let to_spare = pool.slots.outgoing.to_spare(held);
        let mut copies = Vec::new();
        let payloads =
            self.frames.iter().map(|frame| frame.1).filter(|payload| payload.len() > SHORT_BYTES);
        for payload in payloads.skip(self.ready.len()).take(room) {
            let (target, ends_run) = self.targets[0];
            if target.len as usize != payload.len() {
                return Err(invalid("a place of the wrong size"));
            }
            let write = if let Some(region) = pool.buffers.containing(payload) {
                Write { region, slot: None, rest: payload, target, ends_run }
            } else if let Some(slot) =
                (copies.len() < to_spare).then(|| pool.slots.outgoing.take()).flatten()
            {
                let rest = slot.region.span.slice(0..payload.len());
                copies.push((rest, payload));
                pool.usage.copied_bytes += payload.len() as u64;
                Write { region: slot.region.clone(), slot: Some(slot), rest, target, ends_run }
            } else {
                break;
            };
            self.targets.pop_front();
            self.ready.push_back(write);
        }
        // SAFETY: each slot was free, and the promise made to `queue` holds.
        in_parallel(sink, &mut copies, |(slot, payload), _| unsafe {
            slot.bytes_mut().copy_from_slice(payload.bytes())
        });
        Ok(())
    }

    /// Announces the waiting long frames, in runs. A short frame ends a run, or it would overtake that.
    fn announce(&mut self, connection: &mut Connection) -> io::Result<()> {
        let waiting = self.frames.len() - self.passed;
        // While a whole run is announced already, wait until there is another.
        let can_wait =
            self.announced >= MAX_RUN && waiting.min(MAX_ANNOUNCED - self.announced) < MAX_RUN;
        if waiting == 0 || can_wait || !connection.can_send() {
            return Ok(());
        }
        let length = run_length(self.frames.len() + self.writes.len());
        let mut list = FrameList::new();
        let mut run = 0;
        while let Some((header, payload)) =
            self.frames.get(self.passed).filter(|_| self.announced < MAX_ANNOUNCED)
        {
            if payload.len() > SLOT_BYTES {
                return Err(io::Error::other("a frame is too long for RDMA"));
            } else if payload.len() > SHORT_BYTES {
                list.push(*header);
                self.announced += 1;
                run += 1;
            }
            if run == length || payload.len() <= SHORT_BYTES {
                list.end_run();
                run = 0;
            }
            self.passed += 1;
        }
        list.end_run();
        if list.len() > 0 {
            connection.send(Kind::Announce, list.parts());
        }
        Ok(())
    }
}
