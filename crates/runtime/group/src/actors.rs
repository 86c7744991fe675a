//! The addresses of one rank's actors.

use actix::{Addr, MailboxError};
use allrail_barrier::{Barrier, BarrierCall, Wait, WaitOutcome};
use allrail_membership::Membership;
use allrail_plane::DataPlane;
use allrail_scheduler::Scheduler;
use allrail_settings::Progress;
use allrail_store::OrderService;
use allrail_types::{Error, Result};
use std::sync::Arc;

/// What all groups of one rank share.
#[derive(Clone)]
pub struct Actors {
    /// The engine and the rails, which a blocking caller borrows from their actors.
    pub plane: Arc<DataPlane>,
    /// The scheduler.
    pub scheduler: Addr<Scheduler>,
    /// The membership actor.
    pub membership: Addr<Membership>,
    /// The barrier actor.
    pub barrier: Addr<Barrier>,
    /// Sends and receives the shard store's orders.
    pub order_service: OrderService,
    /// How progress is shown.
    pub progress: Progress,
    /// Whether the job is elastic.
    pub is_elastic: bool,
}

impl Actors {
    /// Tells the barrier actor that this rank has reached a named barrier.
    pub(crate) fn reach(&self, barrier_call: BarrierCall, done: WaitOutcome) -> Result<()> {
        self.plane.check_epoch(barrier_call.epoch)?;
        self.barrier.do_send(Wait { barrier_call, done, caller: self.plane.recorder().caller() });
        Ok(())
    }
}

/// The error for a message that found its actor gone.
pub fn stopped(cause: MailboxError) -> Error {
    Error::system("reach one of allrail's actors", cause)
}
