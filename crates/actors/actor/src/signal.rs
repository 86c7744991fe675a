//! Hands one result from an actor to a caller.

use allrail_types::Result;
use parking_lot::{Condvar, Mutex};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

/// The outcome of an operation. Threads can sleep on it, and a task of any runtime can await it.
#[derive(Debug, Default)]
pub struct Signal {
    outcome: OnceLock<Result<()>>,
    waker: Mutex<Option<Waker>>,
    sleepers: Condvar,
    awaited: AtomicBool,
}

/// Receives an operation's outcome, and owns whatever must stay alive until then.
pub trait Waiter: Send + Sync {
    /// Set once nothing touches the operation's buffers any more.
    fn signal(&self) -> &Signal;
}

impl Waiter for Signal {
    fn signal(&self) -> &Signal {
        self
    }
}

impl Signal {
    /// Sets the outcome, unless it is already set.
    pub fn set(&self, outcome: Result<()>) {
        let _ = self.outcome.set(outcome);
        let waker = self.waker.lock().take();
        self.sleepers.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    /// The outcome, if it is set.
    #[inline]
    pub fn get(&self) -> Option<Result<()>> {
        self.outcome.get().cloned()
    }

    /// Whether a thread or task has ever waited for it, and so is probably doing nothing else.
    pub fn is_awaited(&self) -> bool {
        self.awaited.load(Relaxed)
    }

    /// Sleeps until the outcome is set, or until `deadline`.
    pub fn wait(&self, deadline: Option<Instant>) -> Option<Result<()>> {
        self.awaited.store(true, Relaxed);
        let mut guard = self.waker.lock();
        let unset = |_: &mut _| self.outcome.get().is_none();
        match deadline {
            Some(deadline) => drop(self.sleepers.wait_while_until(&mut guard, unset, deadline)),
            None => self.sleepers.wait_while(&mut guard, unset),
        }
        self.get()
    }

    /// Polls the outcome on behalf of a future.
    pub fn poll(&self, context: &Context<'_>) -> Poll<Result<()>> {
        self.awaited.store(true, Relaxed);
        *self.waker.lock() = Some(context.waker().clone());
        self.get().map_or(Poll::Pending, Poll::Ready)
    }
}
