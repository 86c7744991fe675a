//! Who waits for a call, and how they are woken.

use allrail_actor::{Signal, Waiter};
use allrail_telemetry::Caller;
use allrail_types::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// What travels through the engine with a call.
pub struct Ticket {
    /// In the records' nanoseconds.
    pub(crate) started: u64,
    /// When it is next shown as stuck, and whether its stall has been logged.
    pub(crate) stuck_after: u64,
    pub(crate) logged: bool,
    pub(crate) caller: Caller,
    pub(crate) queued: bool,
    /// Its position in its batch.
    pub(crate) place: usize,
    /// `None` only while the call's own thread has held the engine ever since submitting it.
    pub(crate) waiter: Option<Arc<dyn Waiter>>,
}

impl Ticket {
    #[inline]
    pub(crate) fn new(started: u64, caller: Caller, waiter: Option<Arc<dyn Waiter>>) -> Self {
        Self {
            started,
            stuck_after: 0,
            logged: false,
            caller,
            queued: waiter.is_some(),
            place: 0,
            waiter,
        }
    }
}

/// Finished calls whose waiters have yet to hear. They are told when this is dropped, which must
/// be with no lock held: waking a task or freeing a buffer runs the user's code.
#[derive(Default)]
pub(crate) struct Wakeups(Vec<(Arc<dyn Waiter>, Result<()>)>);

impl Wakeups {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, waiter: Arc<dyn Waiter>, outcome: Result<()>) {
        self.0.push((waiter, outcome));
    }

    pub fn has(&self, signal: &Signal) -> bool {
        self.0.iter().any(|(waiter, _)| std::ptr::eq(waiter.signal(), signal))
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // One that panics must not keep the others from hearing.
            let wake = |(waiter, outcome): (Arc<dyn Waiter>, _)| {
                catch_unwind(AssertUnwindSafe(move || waiter.signal().set(outcome)))
            };
            self.0.drain(..).for_each(|wakeup| drop(wake(wakeup)));
        }
    }
}
