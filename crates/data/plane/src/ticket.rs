//! Who waits for a call, and how they are woken.

use crate::Mode;
use allrail_actor::{Signal, Waiter};
use allrail_telemetry::Caller;
use allrail_types::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// The data plane's own data about a call, which the engine keeps with it.
pub struct Ticket {
    /// When the call was made, by [`allrail_telemetry::nanoseconds`].
    pub(crate) started: u64,
    /// The age in nanoseconds at which the call is next recorded as stuck.
    pub(crate) stuck_after: u64,
    /// Whether the call's stall has been logged.
    pub(crate) logged: bool,
    pub(crate) caller: Caller,
    pub(crate) queued: bool,
    /// The call's position in its batch.
    pub(crate) batch_index: usize,
    /// `None` only while the call's own thread has held the engine ever since submitting it.
    pub(crate) waiter: Option<Arc<dyn Waiter>>,
}

impl Ticket {
    #[inline]
    pub(crate) fn new(started: u64, caller: Caller, mode: Mode) -> Self {
        Self {
            started,
            stuck_after: 0,
            logged: false,
            caller,
            queued: mode == Mode::Queued,
            batch_index: 0,
            waiter: None,
        }
    }
}

/// Finished calls whose waiters have not been woken. Dropping this wakes them. No lock may be held
/// then, since waking a task or freeing a buffer runs the user's code.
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
            // A waiter that panics must not keep the others from being woken.
            let wake = |(waiter, outcome): (Arc<dyn Waiter>, _)| {
                catch_unwind(AssertUnwindSafe(move || waiter.signal().set(outcome)))
            };
            self.0.drain(..).for_each(|wakeup| drop(wake(wakeup)));
        }
    }
}
