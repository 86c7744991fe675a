//! The addresses of one rank's actors.

use actix::{Actor, Addr, Context, Handler, Message};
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
    pub data_plane: Arc<DataPlane>,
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
    pub(crate) fn enter_barrier(&self, barrier_call: BarrierCall, done: WaitOutcome) -> Result<()> {
        self.data_plane.check_epoch(barrier_call.epoch)?;
        self.barrier.do_send(Wait {
            barrier_call,
            done,
            caller: self.data_plane.recorder().caller(),
        });
        Ok(())
    }
}

/// Returns a task that sends `message` to `actor`, and waits for the answer.
pub fn ask<A, M>(actor: &Addr<A>, message: M) -> impl AsyncFnOnce() -> Result<M::Result> + use<A, M>
where
    A: Actor<Context = Context<A>> + Handler<M>,
    M: Message<Result: Send> + Send + 'static,
{
    let actor = actor.clone();
    let stopped = |cause| Error::system("reach one of allrail's actors", cause);
    async move || actor.send(message).await.map_err(stopped)
}
