//! A channel's sending side: the frames that are still to be sent, or may have to be replayed.

use crate::arrivals::MAX_REORDER;
use crate::ids::{BufferOwner, CallId};
use crate::pool::{Buffer, Pool, capacity};
use allrail_rail::{LinkId, Span, Transfer};
use allrail_wire::{Header, widen};
use std::collections::VecDeque;

/// The memory that a frame refers to.
pub enum Source {
    /// The frame has no payload.
    None,
    /// A piece in a call's own buffer, sent zero-copy.
    Piece {
        /// The piece's bytes.
        span: Span,
        /// The call that owns the buffer.
        owner: BufferOwner,
        /// What a replay would read.
        replay: Replay,
    },
    /// A copy in a buffer from the pool.
    Copy(Buffer),
}

/// The memory that the logs of all channels share.
#[derive(Default)]
pub struct SendMemory {
    pub pool: Pool,
    /// The bytes that replay copies may still take.
    pub replay_bytes: isize,
    /// The call buffers that no frame refers to any more, and whether their transfers completed.
    pub returned: VecDeque<(BufferOwner, bool)>,
}

impl SendMemory {
    /// Copies `bytes` into a buffer from the pool, and counts it against `replay_bytes`.
    #[inline]
    pub fn copy_payload(&mut self, bytes: &[u8]) -> Source {
        self.replay_bytes -= capacity(bytes.len()) as isize;
        Source::Copy(self.pool.copy(bytes))
    }
}

/// What a piece would be replayed from.
#[derive(Clone, Copy, PartialEq)]
pub enum Replay {
    /// The call's buffer, which the call gets back when the piece is acknowledged.
    ZeroCopy,
    /// A copy, so that the call gets its buffer back as soon as the piece is sent.
    Copy,
    /// A copy if there is room for one once the piece is sent, and otherwise the call's buffer.
    CopyIfRoom,
}

struct Entry {
    header: Header,
    source: Source,
    /// The link that it was last given to.
    link: Option<LinkId>,
    /// Whether the frame needs no replay, because it is acknowledged or went on a lossless link.
    safe: bool,
    /// Whether a rail has the frame, or the frame is on its way to a rail.
    in_rail: bool,
}

impl Entry {
    #[inline]
    fn release(&mut self, memory: &mut SendMemory) {
        match std::mem::replace(&mut self.source, Source::None) {
            Source::None => {}
            Source::Piece { owner, .. } => memory.returned.push_back((owner, true)),
            Source::Copy(buffer) => {
                memory.replay_bytes += capacity(buffer.span().len()) as isize;
                memory.pool.give(buffer);
            }
        }
    }

    /// Replaces the call's buffer with a copy, if `replay` allows that. No rail may have the entry.
    #[inline]
    fn detach(&mut self, memory: &mut SendMemory) {
        if let Source::Piece { span, replay, .. } = self.source
            && (replay == Replay::Copy || (replay == Replay::CopyIfRoom && memory.replay_bytes > 0))
        {
            // SAFETY: the call keeps the piece valid and unchanged until `release`.
            let copy = memory.copy_payload(unsafe { span.bytes() });
            self.release(memory);
            self.source = copy;
        }
    }
}

#[derive(Default)]
pub struct SendLog {
    entries: VecDeque<Entry>,
    /// The number of the first entry.
    first: u64,
    /// The number of the first entry that no link has had.
    cursor: u64,
    /// The entries to replay, because their links were lost.
    to_replay: VecDeque<u64>,
    /// The peer has every frame below this number.
    pub acked: u64,
}

impl SendLog {
    /// The number that the next frame will get.
    #[inline]
    pub fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    pub fn is_acknowledged(&self) -> bool {
        self.acked == self.end()
    }

    /// Whether no frame waits to be sent or acknowledged.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How many frames wait for a link.
    pub fn waiting(&self) -> u64 {
        self.end() - self.cursor + self.to_replay.len() as u64
    }

    #[inline]
    pub fn push(&mut self, mut header: Header, source: Source) {
        header.number = self.end() as u32;
        self.entries.push_back(Entry { header, source, link: None, safe: false, in_rail: false });
    }

    /// Counts a frame that has gone on a lossless link without an entry. The log must be empty.
    #[inline]
    pub fn skip(&mut self) {
        self.first += 1;
        self.cursor += 1;
    }

    #[inline]
    fn entry(&mut self, number: u64) -> Option<&mut Entry> {
        self.entries.get_mut(number.wrapping_sub(self.first) as usize)
    }

    /// The number and length of the next frame to send.
    #[inline]
    pub fn peek(&mut self) -> Option<(u64, usize)> {
        while let Some(&number) = self.to_replay.front() {
            match self.entry(number) {
                Some(entry) if !entry.safe => return Some((number, entry.header.len as usize)),
                _ => _ = self.to_replay.pop_front(),
            }
        }
        let number = Some(self.cursor).filter(|number| number - self.acked < MAX_REORDER)?;
        self.entry(number).map(|entry| (number, entry.header.len as usize))
    }

    /// Hands the frame that [`peek`](Self::peek) showed to `link`. Also returns the call whose piece it is.
    #[inline]
    pub fn take(
        &mut self,
        link: LinkId,
        lossless: bool,
        memory: &SendMemory,
    ) -> (Transfer, Option<CallId>) {
        let number = self.to_replay.pop_front().unwrap_or(self.cursor);
        self.cursor = self.cursor.max(number + 1);
        let entry = &mut self.entries[(number - self.first) as usize];
        entry.link = Some(link);
        entry.in_rail = true;
        let mut transfer = Transfer { link, header: entry.header, memory: Span::EMPTY };
        let mut call = None;
        match &mut entry.source {
            Source::None => {}
            Source::Copy(buffer) => transfer.memory = buffer.span(),
            Source::Piece { span, replay, owner } => {
                call = Some(owner.call);
                if *replay == Replay::Copy && memory.replay_bytes <= 0 {
                    *replay = Replay::ZeroCopy;
                }
                if *replay != Replay::Copy && !lossless {
                    transfer.header.flags |= Header::ACK_NOW;
                }
                transfer.memory = *span;
            }
        }
        (transfer, call)
    }

    /// The rail has finished with a frame. The replay copy is made only here, so it does not delay
    /// the peer.
    #[inline]
    pub fn sent(&mut self, number: u32, lossless: bool, memory: &mut SendMemory) {
        let Some(entry) = self.entry(widen(number, self.first)) else { return };
        entry.in_rail = false;
        entry.safe |= lossless;
        if entry.safe {
            entry.release(memory)
        } else {
            entry.detach(memory)
        }
        self.retire();
    }

    /// The peer has this frame, though perhaps not all before it.
    #[inline]
    pub fn delivered(&mut self, number: u64, memory: &mut SendMemory) {
        if let Some(entry) = self.entry(number) {
            entry.safe = true;
            if !entry.in_rail {
                entry.release(memory);
            }
            self.retire();
        }
    }

    #[inline]
    pub fn acknowledge(&mut self, ack: u32, memory: &mut SendMemory) -> Result<(), &'static str> {
        let ack = widen(ack, self.acked);
        if ack > self.cursor {
            return Err("an acknowledgement of a frame that was never sent");
        }
        (self.acked.max(self.first)..ack).for_each(|number| self.delivered(number, memory));
        self.acked = self.acked.max(ack);
        Ok(())
    }

    /// Queues for replay the frames that `link` may have lost. The link must be fenced.
    pub fn requeue(&mut self, link: LinkId, memory: &mut SendMemory) {
        for (number, entry) in (self.first..).zip(&mut self.entries) {
            if entry.link.take_if(|had| *had == link).is_some() {
                entry.in_rail = false;
                if entry.safe {
                    entry.release(memory);
                } else {
                    entry.detach(memory);
                    self.to_replay.push_back(number);
                }
            }
        }
        self.retire();
    }

    /// Drops every frame. All of the channel's links must be fenced.
    pub fn abandon(&mut self, memory: &mut SendMemory) {
        let end = self.end();
        self.first = end;
        self.cursor = end;
        self.acked = end;
        self.entries.drain(..).for_each(|mut entry| entry.release(memory));
    }

    /// Gives the buffers of `call` back as early as possible. Its frames are still sent, from
    /// copies, so that both ends agree on frame numbers and credit.
    pub fn withdraw(&mut self, call: CallId, memory: &mut SendMemory) {
        for entry in &mut self.entries {
            match &mut entry.source {
                Source::Piece { owner, replay, .. } if owner.call == call => *replay = Replay::Copy,
                _ => continue,
            }
            if !entry.in_rail {
                entry.detach(memory);
            }
        }
    }

    #[inline]
    fn retire(&mut self) {
        while self.entries.front().is_some_and(|entry| entry.safe && !entry.in_rail) {
            self.entries.pop_front();
            self.first += 1;
        }
    }
}
