//! Frames on one connection.

mod receiver;
mod run;
mod sender;

use crate::connection::{Connection, Kind, invalid};
use crate::pool::Pool;
use allrail_rail::{LinkId, Sink, Transfer};
use ibverbs::ibv_wc;
use receiver::Receiver;
use sender::Sender;
use std::io;
use std::time::Duration;

/// How often quiet links are checked.
pub const TICK: Duration = Duration::from_millis(500);

/// Devices do not always report a request that cannot be delivered. So a link that was probed is
/// closed if it still has no completion this long after the device should have given up.
const GRACE: Duration = Duration::from_secs(10);

/// Dropping a link fences it. The field order matters: windows must be freed before the queue pair.
pub struct RdmaLink {
    sender: Sender,
    receiver: Receiver,
    pub connection: Connection,
    silent_ticks: u32,
    /// Whether the link is in the rail's list of busy links.
    pub listed: bool,
}

impl RdmaLink {
    pub fn new(connection: Connection) -> Self {
        Self {
            sender: Default::default(),
            receiver: Default::default(),
            connection,
            silent_ticks: 0,
            listed: false,
        }
    }

    /// # Safety
    /// As for [`allrail_rail::Rail::post`].
    pub unsafe fn queue(&mut self, transfer: &Transfer) {
        // SAFETY: the caller's promise.
        unsafe { self.sender.queue(transfer.header, transfer.memory) };
    }

    /// Handles one of the link's completions. [`advance`](Self::advance) must follow.
    pub fn complete(
        &mut self,
        completion: &ibv_wc,
        id: LinkId,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        self.silent_ticks = 0;
        let Some(message) = self.connection.complete(completion)? else { return Ok(()) };
        match message.kind {
            Kind::Frame => return self.receiver.short(message, &mut self.connection, id, sink),
            Kind::Announce => self.receiver.expect(self.connection.bytes(&message))?,
            Kind::Grant => self.sender.granted(self.connection.bytes(&message))?,
            Kind::Written => self.receiver.written()?,
            Kind::Credit => {}
            Kind::Handshake => return Err(invalid("a greeting after the handshake")),
        }
        sink.heard(id);
        self.connection.release(message);
        Ok(())
    }

    /// Delivers and sends all that it can. Returns whether anything happened.
    pub fn advance(
        &mut self,
        pool: &mut Pool,
        id: LinkId,
        sink: &mut dyn Sink,
    ) -> io::Result<bool> {
        let delivered = self.receiver.advance(&mut self.connection, pool, id, sink)?;
        self.sender.free(&self.connection);
        self.sender.send(&mut self.connection, pool, id, sink)?;
        let requests = self.connection.commit()?;
        pool.usage.work_requests += requests as u64;
        Ok(self.sender.report(&self.connection, id, sink) || delivered || requests > 0)
    }

    /// Whether frames wait for something.
    pub fn is_busy(&self) -> bool {
        self.sender.is_busy() || self.receiver.is_busy()
    }

    /// A peer cannot say that it has dropped its queue pair, so a quiet link is probed. The device
    /// tries to deliver a request for `retry_time`.
    pub fn tick(&mut self, retry_time: Duration) -> io::Result<()> {
        self.silent_ticks += 1;
        match self.silent_ticks {
            2 => self.connection.probe(),
            ticks if ticks * TICK >= retry_time + GRACE => {
                return Err(io::Error::other("its device reports nothing"));
            }
            _ => {}
        }
        Ok(())
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.connection.queue.halt();
    }
}
