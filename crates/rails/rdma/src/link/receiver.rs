//! The receiving half of a link.

use crate::connection::{Connection, Kind, MAX_ANNOUNCED, Message, Target, invalid};
use crate::pool::{Pool, SLOT_BYTES, Slot};
use crate::verbs::{Region, Window, WorkRequest};
use allrail_rail::{LinkId, Sink, Span};
use allrail_wire::Header;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The most destinations that are granted to the peer at once.
const MAX_GRANTED: usize = 8;

/// Where a long frame is written.
enum Place {
    /// A slot of the pool. The sink reads the frame from there, or it is copied to the span if
    /// there is one.
    Slot(Slot, Option<Span>),
    /// A caller's buffer, through a memory window that covers only this frame. The frame counts as
    /// received only once the window is invalidated. `closed` is the mark of that request.
    Window { window: Window, _region: Arc<Region>, closed: Option<u64> },
}

enum Arrival {
    Short(Message),
    Long(Header, Place),
}

#[derive(Default)]
pub struct Receiver {
    announced: VecDeque<Header>,
    granted: VecDeque<(Header, Place)>,
    /// The frames that have arrived and are not delivered yet.
    arrivals: VecDeque<Arrival>,
    /// Invalidated windows, for reuse.
    windows: Vec<Window>,
}

impl Receiver {
    pub fn is_busy(&self) -> bool {
        !(self.announced.is_empty() && self.arrivals.is_empty())
    }

    pub fn expect(&mut self, headers: &[u8]) -> io::Result<()> {
        for header in headers.chunks(Header::BYTES).filter_map(Header::read) {
            if !(1..=SLOT_BYTES).contains(&(header.len as usize))
                || self.announced.len() == MAX_ANNOUNCED
            {
                return Err(invalid("more frames announced, or longer ones, than a link takes"));
            }
            self.announced.push_back(header);
        }
        Ok(())
    }

    pub fn written(&mut self) -> io::Result<()> {
        let (header, place) =
            self.granted.pop_front().ok_or_else(|| invalid("a write that had no place"))?;
        self.arrivals.push_back(Arrival::Long(header, place));
        Ok(())
    }

    pub fn short(
        &mut self,
        message: Message,
        connection: &mut Connection,
        id: LinkId,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        let bytes = connection.bytes(&message);
        let header =
            Header::read(bytes).filter(|header| Header::BYTES + header.len as usize == bytes.len());
        let header = header.ok_or_else(|| invalid("a frame of another length than it says"))?;
        if header.kind == allrail_wire::Kind::Ack as u8 {
            sink.frame(id, &header, &[]);
            connection.release(message);
        } else {
            self.arrivals.push_back(Arrival::Short(message));
        }
        Ok(())
    }

    /// Delivers frames, and grants destinations for announced ones. Returns whether it delivered any.
    pub fn advance(
        &mut self,
        connection: &mut Connection,
        pool: &mut Pool,
        id: LinkId,
        sink: &mut dyn Sink,
    ) -> io::Result<bool> {
        for arrival in &mut self.arrivals {
            if let Arrival::Long(_, Place::Window { window, closed: closed @ None, .. }) = arrival
                && connection.room() > 0
            {
                // SAFETY: the window is kept until the request is done, or until the queue pair is halted.
                unsafe { connection.request(WorkRequest::Invalidate(window)) };
                *closed = Some(connection.mark());
            }
        }
        let is_ready = |arrival: &mut _, connection: &Connection| match arrival {
            Arrival::Long(_, Place::Window { closed, .. }) => {
                closed.is_some_and(|mark| connection.is_done(mark))
            }
            _ => true,
        };
        let mut delivered = false;
        while let Some(arrival) =
            self.arrivals.pop_front_if(|arrival| is_ready(arrival, connection))
        {
            delivered = true;
            match arrival {
                Arrival::Short(message) => {
                    let (header, payload) = connection.bytes(&message).split_at(Header::BYTES);
                    pool.usage.copied_bytes += payload.len() as u64;
                    sink.frame(id, &bytemuck::pod_read_unaligned(header), payload);
                    connection.release(message);
                }
                Arrival::Long(header, Place::Slot(slot, claimed)) => {
                    // SAFETY: the peer has said that it is done with the slot.
                    let payload = unsafe { slot.region.span.slice(0..header.len as usize).bytes() };
                    pool.usage.copied_bytes += payload.len() as u64;
                    if let Some(span) = claimed {
                        // SAFETY: the sink gave this span to the link until `landed`.
                        unsafe { span.bytes_mut() }.copy_from_slice(payload);
                        sink.landed(id, &header);
                    } else {
                        sink.frame(id, &header, payload);
                    }
                }
                Arrival::Long(header, Place::Window { window, .. }) => {
                    connection.queue.device.has_used_window.store(true, Relaxed);
                    self.windows.push(window);
                    sink.landed(id, &header);
                }
            }
        }
        self.grant(connection, pool, id, sink);
        Ok(delivered)
    }

    fn grant(&mut self, connection: &mut Connection, pool: &Pool, id: LinkId, sink: &mut dyn Sink) {
        let mut targets = Vec::new();
        // Room for a bind, and for the message.
        while !self.announced.is_empty()
            && self.granted.len() < MAX_GRANTED
            && connection.can_send()
            && connection.room() > 1
        {
            let held =
                self.granted.iter().filter(|(_, place)| matches!(place, Place::Slot(..))).count();
            // A claim cannot be undone, so take a slot first, in case no window can be bound.
            let Some(slot) = pool.incoming.can_spare(held).then(|| pool.incoming.take()).flatten()
            else {
                break;
            };
            let header = self.announced.pop_front().expect("it is not empty");
            let direct = connection.queue.device.has_windows() && !pool.buffers.is_empty();
            let claimed = direct.then(|| sink.claim(id, &header)).flatten();
            let (place, span, key) =
                claimed.and_then(|span| self.open(span, connection, pool)).unwrap_or_else(|| {
                    let span = slot.region.span;
                    let key = slot.region.remote_key();
                    (Place::Slot(slot, claimed), span, key)
                });
            targets.push(Target { address: span.start().addr() as u64, key, len: header.len });
            self.granted.push_back((header, place));
        }
        if !targets.is_empty() {
            connection.send(Kind::Grant, [bytemuck::cast_slice(&targets), &[]]);
        }
    }

    /// Binds a window to `span`, if that is registered and the device has a window to spare.
    fn open(
        &mut self,
        span: Span,
        connection: &mut Connection,
        pool: &Pool,
    ) -> Option<(Place, Span, u32)> {
        let region = pool.buffers.containing(span)?;
        let mut window =
            self.windows.pop().or_else(|| Window::new(&connection.queue.device).ok())?;
        // SAFETY: the result keeps the window and the region. The link has the span until `landed`
        // or a fence.
        unsafe { connection.request(WorkRequest::Bind(&mut window, &region, span)) };
        let key = window.key;
        Some((Place::Window { window, _region: region, closed: None }, span, key))
    }
}
