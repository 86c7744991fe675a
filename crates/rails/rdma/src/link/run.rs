//! The destinations of one run of long frames, from its grant to its delivery.

use crate::buffers::Buffers;
use crate::connection::{Connection, Target};
use crate::pool::{Pool, Slot};
use crate::runs::FrameList;
use crate::verbs::{Region, Window, WorkRequest};
use allrail_rail::{LinkId, Sink, Span, in_parallel};
use allrail_wire::Header;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Where a long frame is written.
enum Place {
    /// A slot of the pool, from which the sink reads the frame.
    Slot(Slot),
    /// A slot, from which the frame is copied to this span of a caller's buffer.
    Staged(Slot, Span),
    /// This span of a caller's buffer, through the run's window with this index.
    Direct(Span, usize),
}

/// A memory window over adjacent frames, and nothing else.
struct Opening {
    window: Window,
    region: Arc<Region>,
    span: Span,
}

#[derive(Default)]
pub struct Run {
    frames: Vec<(Header, Place)>,
    openings: Vec<Opening>,
    /// How many windows have a request that invalidates them, and the mark of the last. The frames count
    /// as received only once the peer can write no more.
    closing: usize,
    closed_at: u64,
}

impl Run {
    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn slots(&self) -> usize {
        self.frames.iter().filter(|(_, place)| !matches!(place, Place::Direct(..))).count()
    }

    pub fn windows(&self) -> usize {
        self.openings.len()
    }

    /// Adds a frame, which may have `claimed` a span of a caller's buffer. A claim cannot be undone, so
    /// the `slot` stands by in case that span can get no window.
    pub fn add(
        &mut self,
        header: Header,
        slot: Slot,
        claimed: Option<Span>,
        buffers: &Buffers,
        new_window: impl FnOnce() -> Option<Window>,
    ) {
        let place = match claimed {
            None => Place::Slot(slot),
            Some(span) => match self.cover(span, buffers, new_window) {
                Some(index) => Place::Direct(span, index),
                None => Place::Staged(slot, span),
            },
        };
        self.frames.push((header, place));
    }

    /// Extends a window over `span` or adds one, if that is registered. Returns the window's index.
    fn cover(
        &mut self,
        span: Span,
        buffers: &Buffers,
        new_window: impl FnOnce() -> Option<Window>,
    ) -> Option<usize> {
        let region = buffers.containing(span)?;
        let offset = |span: Span| span.start().addr() - region.span.start().addr();
        for (index, opening) in self.openings.iter_mut().enumerate() {
            if Arc::ptr_eq(&opening.region, &region)
                && offset(opening.span) + opening.span.len() == offset(span)
            {
                opening.span = region.span.slice(offset(opening.span)..offset(span) + span.len());
                return Some(index);
            }
        }
        self.openings.push(Opening { window: new_window()?, region, span });
        Some(self.openings.len() - 1)
    }

    /// Binds the windows, for which the queue must have room, and lists the frames' destinations.
    pub fn open_windows(&mut self, connection: &mut Connection, targets: &mut FrameList<Target>) {
        for Opening { window, region, span } in &mut self.openings {
            // SAFETY: the run keeps the window and the region. The link has the span until `landed`
            // or a fence.
            unsafe { connection.request(WorkRequest::Bind(window, region, *span)) };
        }
        for (header, place) in &self.frames {
            let (span, key) = match place {
                Place::Slot(slot) | Place::Staged(slot, _) => {
                    (slot.region.span, slot.region.remote_key())
                }
                Place::Direct(span, index) => (*span, self.openings[*index].window.key),
            };
            targets.push(Target { address: span.start().addr() as u64, key, len: header.len });
        }
        targets.end_run();
    }

    /// Invalidates as many of the windows as the queue has room for.
    pub fn close_windows(&mut self, connection: &mut Connection) {
        while let Some(opening) = self.openings.get(self.closing).filter(|_| connection.room() > 0)
        {
            // SAFETY: the window is kept until the request is done, or until the queue pair is halted.
            unsafe { connection.request(WorkRequest::Invalidate(&opening.window)) };
            self.closing += 1;
            self.closed_at = connection.mark();
        }
    }

    pub fn is_closed(&self, connection: &Connection) -> bool {
        self.closing == self.openings.len() && connection.is_done(self.closed_at)
    }

    /// Hands the frames of a closed run to `sink`. Returns the windows, for reuse.
    pub fn deliver(
        self,
        connection: &Connection,
        pool: &mut Pool,
        id: LinkId,
        sink: &mut dyn Sink,
    ) -> impl Iterator<Item = Window> + use<> {
        let is_claimed = |(_, place): &(Header, Place)| !matches!(place, Place::Slot(_));
        for frames in self.frames.chunk_by(|a, b| is_claimed(a) == is_claimed(b)) {
            let mut unclaimed = Vec::new();
            let mut copies = Vec::new();
            for (header, place) in frames {
                let (Place::Slot(slot) | Place::Staged(slot, _)) = place else {
                    connection.queue.device.has_used_window.store(true, Relaxed);
                    continue;
                };
                // SAFETY: the peer has said that it is done with the slot.
                let payload = unsafe { slot.region.span.slice(0..header.len as usize).bytes() };
                pool.usage.copied_bytes += payload.len() as u64;
                match place {
                    Place::Staged(_, span) => copies.push((*span, payload)),
                    _ => unclaimed.push((*header, payload)),
                }
            }
            sink.frames(id, &unclaimed);
            in_parallel(sink, &mut copies, |(span, payload), _| {
                // SAFETY: the sink gave this span to the link until `landed`.
                unsafe { span.bytes_mut() }.copy_from_slice(payload)
            });
            let claimed = frames.iter().filter(|frame| is_claimed(frame));
            claimed.for_each(|(header, _)| sink.landed(id, header));
        }
        self.openings.into_iter().map(|opening| opening.window)
    }
}
