//! The receiving half of a link.

use super::run::Run;
use crate::connection::{Connection, Kind, Message, invalid};
use crate::pool::{Pool, SLOT_BYTES};
use crate::runs::{FrameList, MAX_ANNOUNCED, MAX_RUN};
use crate::verbs::Window;
use allrail_rail::{LinkId, Sink};
use allrail_wire::Header;
use std::collections::VecDeque;
use std::io;

enum Arrival {
    Short(Message),
    Long(Run),
}

#[derive(Default)]
pub struct Receiver {
    /// The frames that have no destination yet, and whether each ends a run.
    announced: VecDeque<(Header, bool)>,
    granted: VecDeque<Run>,
    /// The frames that have arrived and are not delivered yet.
    arrivals: VecDeque<Arrival>,
    /// Invalidated windows, for reuse.
    windows: Vec<Window>,
}

impl Receiver {
    pub fn is_busy(&self) -> bool {
        !(self.announced.is_empty() && self.arrivals.is_empty())
    }

    pub fn expect(&mut self, message: &[u8]) -> io::Result<()> {
        for (header, ends_run) in FrameList::<Header>::read(message)? {
            if !(1..=SLOT_BYTES).contains(&(header.len as usize))
                || self.announced.len() == MAX_ANNOUNCED
            {
                return Err(invalid("more frames announced, or longer ones, than a link takes"));
            }
            self.announced.push_back((header, ends_run));
        }
        Ok(())
    }

    pub fn written(&mut self) -> io::Result<()> {
        let run = self.granted.pop_front().ok_or_else(|| invalid("a write that had no place"))?;
        self.arrivals.push_back(Arrival::Long(run));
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
    ///
    /// It stops after a full run, so that the answers to that are not held up by the next.
    pub fn advance(
        &mut self,
        connection: &mut Connection,
        pool: &mut Pool,
        id: LinkId,
        sink: &mut dyn Sink,
    ) -> io::Result<bool> {
        for arrival in &mut self.arrivals {
            if let Arrival::Long(run) = arrival {
                run.close_windows(connection);
            }
        }
        let is_ready = |arrival: &mut _, connection: &Connection| match arrival {
            Arrival::Long(run) => run.is_closed(connection),
            Arrival::Short(_) => true,
        };
        let before = self.arrivals.len();
        let mut long_frames = 0;
        while let Some(arrival) = self
            .arrivals
            .pop_front_if(|arrival| long_frames < MAX_RUN && is_ready(arrival, connection))
        {
            match arrival {
                Arrival::Short(message) => {
                    let (header, payload) = connection.bytes(&message).split_at(Header::BYTES);
                    pool.usage.copied_bytes += payload.len() as u64;
                    sink.frame(id, &bytemuck::pod_read_unaligned(header), payload);
                    connection.release(message);
                }
                Arrival::Long(run) => {
                    long_frames += run.len();
                    self.windows.extend(run.deliver(connection, pool, id, sink));
                }
            }
        }
        self.grant(connection, pool, id, sink);
        Ok(self.arrivals.len() < before)
    }

    fn grant(&mut self, connection: &mut Connection, pool: &Pool, id: LinkId, sink: &mut dyn Sink) {
        let mut targets = FrameList::new();
        while connection.can_send()
            && let count @ 1.. = self.next_run_length(connection, pool)
        {
            let mut run = Run::default();
            // The queue needs room for each window's bind, and for the message.
            while run.len() < count
                && connection.room() > run.windows() + 1
                && let Some(slot) = pool.slots.incoming.take()
            {
                let (header, _) = self.announced.pop_front().expect("it has a whole run");
                let is_direct = connection.queue.device.has_windows() && !pool.buffers.is_empty();
                let claimed = is_direct.then(|| sink.claim(id, &header)).flatten();
                let new_window =
                    || self.windows.pop().or_else(|| Window::new(&connection.queue.device).ok());
                run.add(header, slot, claimed, &pool.buffers, new_window);
            }
            if run.len() == 0 {
                break;
            }
            run.open_windows(connection, &mut targets);
            self.granted.push_back(run);
        }
        if targets.len() > 0 {
            connection.send(Kind::Grant, targets.parts());
        }
    }

    /// How many frames to grant as the next run. A run waits until it fits, unless the link would be idle.
    fn next_run_length(&self, connection: &Connection, pool: &Pool) -> usize {
        let Some(last) = self.announced.iter().position(|&(_, ends_run)| ends_run) else {
            return 0;
        };
        let slots = &pool.slots.incoming;
        // The link's half of the slots must hold two runs.
        let wanted = (last + 1).min(MAX_RUN).min(slots.count() / 4);
        let to_spare = slots.to_spare(self.granted.iter().map(Run::slots).sum());
        let granted: usize = self.granted.iter().map(Run::len).sum();
        match wanted <= to_spare && granted + wanted <= connection.frames_in_flight {
            false if granted > 0 => 0,
            _ => wanted.min(to_spare),
        }
    }
}
