//! The addresses of one rank's actors.

use actix::{Actor, Addr, Context, Handler, Message};
use allrail_actor::{Clock, Signal};
use allrail_barrier::{Barrier, BarrierCall, Wait, WaitOutcome};
use allrail_membership::Membership;
use allrail_orders::OrderService;
use allrail_plane::DataPlane;
use allrail_scheduler::Scheduler;
use allrail_settings::Progress;
use allrail_types::{Error, Result};
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Instant;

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
    pub(crate) fn enter_barrier(&self, barrier_call: BarrierCall, done: WaitOutcome) {
        self.barrier.do_send(Wait {
            barrier_call,
            done,
            caller: self.data_plane.recorder().caller(),
        });
    }

    /// Waits at a named barrier, and returns every member's value.
    pub fn pass_barrier(&self, barrier_call: BarrierCall) -> Result<Vec<Vec<u8>>> {
        let signal = Arc::new(Signal::default());
        let values = Arc::<Mutex<Vec<Vec<u8>>>>::default();
        let done = WaitOutcome { waiter: signal.clone(), values: values.clone() };
        self.enter_barrier(barrier_call, done);
        while signal.wait(Some(Instant::now() + Clock::TICK)).transpose()?.is_none() {
            allrail_actor::interrupted()?;
        }
        Ok(std::mem::take(&mut *values.lock()))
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
