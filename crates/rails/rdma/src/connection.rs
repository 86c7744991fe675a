//! Short messages over one queue pair, with credit-based flow control.
//!
//! Each message uses up one of the receives that the peer has posted. Its immediate data holds its
//! kind, and how many receives the sender has posted since its previous message.

use crate::verbs::{Device, QueuePair, Region, WorkBatch, WorkRequest};
use allrail_rail::{Pages, Span};
use allrail_wire::Header;
use bytemuck::{Pod, Zeroable};
use ibverbs::ibv_wc;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

/// The longest payload that goes in a message.
pub const SHORT_BYTES: usize = 4 << 10;
const SLOT_BYTES: usize = (Header::BYTES + SHORT_BYTES).next_multiple_of(64);
/// How many requests each queue holds, if the device allows.
pub const DEPTH: usize = 32;
pub const LEAST_DEPTH: usize = 8;
/// The bytes that a connection locks.
pub const BYTES: usize = (2 * DEPTH * SLOT_BYTES).next_multiple_of(4096);
/// Set in the id of a receive. The bits above hold the connection's serial number, and those below
/// the slot.
const RECEIVE: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes of the handshake.
    Handshake = 1,
    /// Only credit.
    Credit,
    /// A header and its payload.
    Frame,
    /// The headers of long frames.
    Announce,
    /// Where each announced frame is to be written.
    Grant,
    /// The oldest granted run has been written.
    Written,
}

impl Kind {
    /// The kind of the received message, or `None` if the completion is not for a receive.
    pub fn of(completion: &ibv_wc) -> Option<Self> {
        let number = completion.imm_data().filter(|_| completion.wr_id() & RECEIVE != 0)? >> 16;
        use Kind::*;
        let all = [Handshake, Credit, Frame, Announce, Grant, Written];
        all.into_iter().find(|&kind| kind as u32 == number)
    }
}

/// Where a long frame is to be written.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Target {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

/// A received message. Its slot is in use until it is released.
pub struct Message {
    pub kind: Kind,
    slot: usize,
    len: usize,
}

/// The serial number of the connection that a completion belongs to.
pub fn serial_of(completion: &ibv_wc) -> u32 {
    (completion.wr_id() >> 32) as u32
}

pub fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// A queue pair with its message slots and credit. The field order drops the pair before its memory.
pub struct Connection {
    pub queue: QueuePair,
    pub serial: u32,
    /// A slot for each receive, and then one for each entry of the send queue.
    slots: Region,
    _pages: Pages,
    pub depth: usize,
    work: WorkBatch,
    /// How many requests have been added to the send queue, and how many are known to have completed.
    added: u64,
    done: u64,
    /// The value of `added` after each request whose completion is awaited.
    signalled: VecDeque<u64>,
    /// The receives that the peer has free, and those posted here that it has not been told of.
    credit: u32,
    owed: u32,
    /// The longest write.
    pub message_bytes: usize,
    /// How many long frames may have a destination at once.
    pub frames_in_flight: usize,
}

impl Connection {
    /// Creates a connection, and posts its receives. `port` is as for a [`QueuePair`].
    pub fn new(device: &Arc<Device>, port: (u8, u16), serial: u32) -> io::Result<Self> {
        let pages = Pages::private(BYTES)?;
        let depth = DEPTH.min(device.depth);
        let mut this = Self {
            queue: QueuePair::new(device, port, depth as u32, serial)?,
            serial,
            // SAFETY: the pages outlast the queue pair.
            slots: unsafe { Region::new(device, pages.span(), false) }?,
            _pages: pages,
            depth,
            work: WorkBatch::default(),
            added: 0,
            done: 0,
            signalled: VecDeque::new(),
            credit: 0,
            owed: 0,
            message_bytes: 0,
            frames_in_flight: 0,
        };
        (0..depth).for_each(|slot| this.release(Message { kind: Kind::Credit, slot, len: 0 }));
        this.owed = 0;
        this.commit()?;
        Ok(this)
    }

    /// Records that the peer is ready, with this many receives.
    pub fn begin(&mut self, receives: u32, message_bytes: u32) {
        self.credit = receives;
        self.message_bytes = message_bytes as usize;
    }

    fn slot(&self, index: usize, len: usize) -> Span {
        self.slots.span.slice(index * SLOT_BYTES..index * SLOT_BYTES + len)
    }

    /// How many more requests the send queue takes.
    #[inline]
    pub fn room(&self) -> usize {
        self.depth - (self.added - self.done) as usize
    }

    /// Whether a message can be sent. The last credit is reserved for returning credit.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.credit > 1 && self.room() > 0
    }

    /// Spends a credit, and returns the immediate data for a message. That message must then be sent.
    #[inline]
    pub fn spend_credit(&mut self, kind: Kind) -> u32 {
        self.credit -= 1;
        (kind as u32) << 16 | std::mem::take(&mut self.owed)
    }

    /// Adds a message of `head` and then `tail`, which together must fit a slot. Both are copied at once.
    #[inline]
    pub fn send(&mut self, kind: Kind, [head, tail]: [&[u8]; 2]) {
        let slot =
            self.slot(self.depth + self.added as usize % self.depth, head.len() + tail.len());
        // SAFETY: the request that last had this place in the queue is done.
        let (first, second) = unsafe { slot.bytes_mut() }.split_at_mut(head.len());
        first.copy_from_slice(head);
        second.copy_from_slice(tail);
        let action = WorkRequest::Send(self.slots.part(slot), self.spend_credit(kind));
        // SAFETY: the slots are the connection's own.
        unsafe { self.request(action) };
    }

    /// Adds a request to the send queue, which must have room.
    ///
    /// # Safety
    /// What the request refers to must last until it is done or the queue pair is halted. After a
    /// halt, the connection must not be committed.
    #[inline]
    pub unsafe fn request(&mut self, action: WorkRequest<'_>) {
        self.work.push(u64::from(self.serial) << 32, action);
        self.added += 1;
        // Only a completion frees room, so some requests must have one.
        if self.added - self.signalled.back().unwrap_or(&self.done) >= self.depth as u64 / 2 {
            self.mark();
        }
    }

    /// Asks for a completion of the request that was just added. Returns a *mark* to pass to
    /// [`is_done`](Self::is_done).
    #[inline]
    pub fn mark(&mut self) -> u64 {
        if self.signalled.back() != Some(&self.added) {
            self.work.signal();
            self.signalled.push_back(self.added);
        }
        self.added
    }

    /// A mark for the request that was just added, which is done once a later request has completed.
    #[inline]
    pub fn position(&self) -> u64 {
        self.added
    }

    #[inline]
    pub fn is_done(&self, mark: u64) -> bool {
        self.done >= mark
    }

    /// Sends an empty write, which the peer's device must acknowledge. That needs neither credit nor a key.
    pub fn probe(&mut self) {
        if self.room() > 0 {
            // SAFETY: it refers to nothing.
            unsafe { self.request(WorkRequest::Write(self.slots.part(Span::EMPTY), 0, 0, None)) };
            self.mark();
        }
    }

    /// Posts all that was added, and returns how many requests that was.
    #[inline]
    pub fn commit(&mut self) -> io::Result<usize> {
        if self.owed as usize >= self.depth / 2 && self.credit > 0 && self.room() > 0 {
            self.send(Kind::Credit, [&[], &[]]);
        }
        let count = self.work.len();
        // SAFETY: the promise made to `request`.
        unsafe { self.queue.post(&mut self.work) }.map(|()| count)
    }

    /// Handles one of the connection's completions. Returns the message, if it is for a receive.
    #[inline]
    pub fn complete(&mut self, completion: &ibv_wc) -> io::Result<Option<Message>> {
        self.queue.device.check(completion)?;
        if completion.wr_id() & RECEIVE == 0 {
            self.done = self.signalled.pop_front().unwrap_or(self.done);
            return Ok(None);
        }
        let kind = Kind::of(completion).ok_or_else(|| invalid("a message of an unknown kind"))?;
        self.credit = self.credit.saturating_add(completion.imm_data & 0xffff);
        let len = if kind == Kind::Written { 0 } else { completion.len() };
        Ok(Some(Message { kind, slot: (completion.wr_id() & (RECEIVE - 1)) as usize, len }))
    }

    #[inline]
    pub fn bytes(&self, message: &Message) -> &[u8] {
        // SAFETY: the device has finished with the slot, and gets it back only with the message.
        unsafe { self.slot(message.slot, message.len).bytes() }
    }

    #[inline]
    pub fn release(&mut self, Message { slot, .. }: Message) {
        let id = u64::from(self.serial) << 32 | RECEIVE | slot as u64;
        self.work.receive(id, self.slots.part(self.slot(slot, SLOT_BYTES)));
        self.owed += 1;
    }
}
