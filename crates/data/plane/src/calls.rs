//! The ways to make a call: blocking, queued, or in a batch of messages.

use crate::borrow::{Borrow, OwnCall, READ_PERIOD_NS, SLICE_NS, SliceEnd};
use crate::direct::Attempt;
use crate::{CoreSupply, DataPlane, PlaneEvent, Ticket};
use allrail_actor::{Signal, Waiter};
use allrail_engine::{Engine, Request, SHORT_MESSAGE_BYTES};
use allrail_telemetry::nanoseconds;
use allrail_types::{Error, ErrorKind, Operation, Result};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// A call of this size is worth handing to rail actors that have threads of their own.
const BULK_BYTES: usize = 4 << 20;
/// A call of this size is worth handing to a single rail's actor and the workers. It outgrows the caches,
/// and one core cannot use all the bandwidth of the memory.
const PARALLEL_BYTES: usize = 16 << 20;
/// A larger call that is queued is never run on its caller's thread. Copying this much takes about as
/// long as waking an actor.
const MAX_DIRECT_QUEUED_BYTES: usize = 64 << 10;
/// A longer batch is not run directly, since its receives would then wait one after another.
const MAX_DIRECT_BATCH: usize = 16;

/// What a caller does once it has started a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// It waits for the call at once, so the actors need not be woken.
    Blocking,
    /// It goes on with other work, and the actors drive the call.
    Queued,
}

/// Fails the engine if a panic unwinds through a call, so that nothing refers to the caller's buffers.
struct FailOnPanic<'a>(&'a DataPlane);

impl Drop for FailOnPanic<'_> {
    fn drop(&mut self) {
        let error = Error::new(ErrorKind::System, "a thread panicked while it was driving a call");
        self.0.tell(PlaneEvent::Fault(error.clone()));
        self.0.fail(error);
    }
}

fn new_signal() -> Arc<Signal> {
    Arc::default()
}

impl DataPlane {
    /// Makes a call, and drives it to its end.
    ///
    /// # Safety
    /// Until this returns, the request's input must be readable and unchanged, and its output must
    /// be the call's alone.
    #[inline]
    pub unsafe fn call(&self, request: &Request<'_>) -> Result<()> {
        // SAFETY: the caller's promise, since this returns only once the signal is set.
        let Some(signal) = unsafe { self.start(request, Mode::Blocking, new_signal) }? else {
            return Ok(());
        };
        let outcome = self.wait_for(&signal, None, Some(request.memory.bytes()));
        outcome.expect("a wait with no deadline has an outcome")
    }

    /// Starts a call. If it has not finished when this returns, the result is what `waiter` made,
    /// and its signal will be set with the call's outcome.
    ///
    /// # Safety
    /// Until the call has finished, the request's input must be readable and unchanged, and its
    /// output must be the call's alone. The engine keeps the waiter until then, so that may own them.
    #[inline(always)]
    pub unsafe fn start<W: Waiter + 'static>(
        &self,
        request: &Request<'_>,
        mode: Mode,
        waiter: impl Fn() -> Arc<W>,
    ) -> Result<Option<Arc<W>>> {
        let guard = FailOnPanic(self);
        // SAFETY: the caller's promise, which `guard` keeps true in a panic.
        let outcome = unsafe {
            let attempt = match mode {
                Mode::Queued if request.memory.bytes() > MAX_DIRECT_QUEUED_BYTES => {
                    Attempt::NotBegun(None)
                }
                _ => self.run_directly(request, mode, &waiter),
            };
            match (attempt, mode) {
                (Attempt::Finished, _) => Ok(None),
                (Attempt::HandedOver(waiter), _) => Ok(Some(waiter)),
                (Attempt::NotBegun(since), Mode::Blocking) => {
                    self.start_and_drive(request, since, waiter)
                }
                (Attempt::NotBegun(_), Mode::Queued) => {
                    let waiter = waiter();
                    self.queue(request, waiter.clone()).map(|()| Some(waiter))
                }
            }
        };
        std::mem::forget(guard);
        outcome
    }

    /// Submits a call to the engine, and drives it for one slice. It may have been waiting `since` an
    /// earlier time.
    #[inline(never)]
    unsafe fn start_and_drive<W: Waiter + 'static>(
        &self,
        request: &Request<'_>,
        since: Option<u64>,
        waiter: impl Fn() -> Arc<W>,
    ) -> Result<Option<Arc<W>>> {
        let now = nanoseconds();
        let started = since.unwrap_or(now);
        let ticket = Ticket::new(started, self.recorder.caller(), Mode::Blocking);
        let mut borrow = Borrow::new(self);
        borrow.engine.now = started;
        // SAFETY: the caller's promise.
        let handle =
            unsafe { borrow.engine.submit(request, ticket) }.inspect_err(|_| borrow.finish())?;
        borrow.engine.now = now;
        let early_messages = borrow.engine.early_messages();
        let mut own = OwnCall::Running(handle);
        if !self.actors_are_faster(&borrow.engine, Some(request.memory.bytes())) {
            borrow.drive(std::slice::from_mut(&mut own), now + SLICE_NS, true);
        }
        // A peer that is sending messages meanwhile would be held up by direct calls, which do not read them.
        if borrow.engine.early_messages() != early_messages && !request.call.operation.is_message()
        {
            self.next_read_at.store(0, Relaxed);
        }
        if let OwnCall::Finished(outcome) = own {
            borrow.finish();
            return outcome.map(|()| None);
        }
        let waiter = waiter();
        borrow.engine.ticket(handle).waiter = Some(waiter.clone());
        borrow.pause();
        Ok(Some(waiter))
    }

    /// Submits a call to the engine, for the actors to drive.
    unsafe fn queue(&self, request: &Request<'_>, waiter: Arc<dyn Waiter>) -> Result<()> {
        let ticket = Ticket::new(nanoseconds(), self.recorder.caller(), Mode::Queued);
        let mut engine = self.engine.lock();
        engine.now = ticket.started;
        // The actors read all the rails.
        self.next_read_at.store(engine.now + READ_PERIOD_NS, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { engine.submit(request, Ticket { waiter: Some(waiter), ..ticket }) }?;
        self.wake_actors(&mut engine);
        Ok(())
    }

    /// Posts all of these sends and receives, or none if the engine has no room for all, and drives
    /// them for one slice. Returns a signal for each, or an empty list if all have already succeeded.
    /// The caller must [`wait`](Self::wait) for the signals at once, since the actors are not woken.
    ///
    /// # Safety
    /// Nothing else may use a request's memory until the signal at the same index is set.
    pub unsafe fn post_all(&self, messages: &[Request<'_>]) -> Result<Vec<Arc<Signal>>> {
        let guard = FailOnPanic(self);
        // SAFETY: the caller's promise, which `guard` keeps true in a panic.
        let signals = unsafe { self.post_unguarded(messages) };
        std::mem::forget(guard);
        signals
    }

    unsafe fn post_unguarded(&self, messages: &[Request<'_>]) -> Result<Vec<Arc<Signal>>> {
        // Sends go first, so that no receive waits for the answer to one that has yet to be made.
        let indices = |operation| {
            (0..messages.len()).filter(move |&index| messages[index].call.operation == operation)
        };
        let mut rest = indices(Operation::Send).chain(indices(Operation::Receive)).peekable();
        let is_short = |message: &Request<'_>| message.memory.bytes() <= SHORT_MESSAGE_BYTES;
        let mut finished = 0;
        let mut since = None;
        if messages.len() <= MAX_DIRECT_BATCH && messages.iter().all(is_short) {
            let mut finishes = |&index: &usize| {
                // SAFETY: the caller's promise. A message is one frame, so it is never handed over halfway.
                let attempt =
                    unsafe { self.run_directly(&messages[index], Mode::Blocking, new_signal) };
                if let Attempt::NotBegun(waiting) = attempt {
                    since = waiting;
                }
                matches!(attempt, Attempt::Finished)
            };
            finished = std::iter::from_fn(|| rest.next_if(&mut finishes)).count();
        }
        if finished > 0 && finished == messages.len() {
            return Ok(Vec::new());
        }
        let now = nanoseconds();
        let started = since.unwrap_or(now);
        let caller = self.recorder.caller();
        let mut borrow = Borrow::new(self);
        borrow.engine.now = started;
        if finished == 0 {
            borrow.engine.check_room(messages.len()).inspect_err(|_| borrow.finish())?;
        }
        let mut own: SmallVec<[_; 4]> =
            messages.iter().map(|_| OwnCall::Finished(Ok(()))).collect();
        for index in rest {
            let request = &messages[index];
            let ticket =
                Ticket { batch_index: index, ..Ticket::new(started, caller, Mode::Blocking) };
            // SAFETY: the caller's promise.
            let handle = unsafe { borrow.engine.submit(request, ticket) };
            own[index] =
                handle.map_or_else(|error| OwnCall::Finished(Err(error)), OwnCall::Running);
        }
        borrow.engine.now = now;
        if own.is_empty() || borrow.drive(&mut own, now + SLICE_NS, true) == SliceEnd::Finished {
            borrow.finish();
            if own.iter().all(|own| matches!(own, OwnCall::Finished(Ok(())))) {
                return Ok(Vec::new());
            }
        }
        let signals = own.into_iter().map(|own| borrow.signal_for(own)).collect();
        borrow.pause();
        Ok(signals)
    }

    pub(crate) fn wake_actors(&self, engine: &mut Engine<Ticket>) {
        if self.callers_drive() {
            self.set_callers_drive(false, engine);
        } else {
            self.tell(PlaneEvent::Progressed);
        }
    }

    /// Whether the actors would finish a call sooner than its own thread, by working in parallel. The
    /// size of a queued call is not known.
    #[inline]
    fn actors_are_faster(&self, engine: &Engine<Ticket>, bytes: Option<usize>) -> bool {
        let is_huge =
            || bytes.unwrap_or_else(|| engine.largest_collective_bytes()) >= PARALLEL_BYTES;
        self.core_supply() == CoreSupply::Spare
            && bytes.is_none_or(|bytes| bytes >= BULK_BYTES)
            && (engine.rails_in_use() > 1 || (self.workers.count() > 0 && is_huge()))
    }

    /// Waits for a started call's signal or for `deadline`, driving for as long as things move.
    pub fn wait(&self, signal: &Signal, deadline: Option<Instant>) -> Option<Result<()>> {
        self.wait_for(signal, deadline, None)
    }

    fn wait_for(
        &self,
        signal: &Signal,
        deadline: Option<Instant>,
        bytes: Option<usize>,
    ) -> Option<Result<()>> {
        if self.core_supply() == CoreSupply::Spare && signal.get().is_none() {
            let mut engine = self.engine.lock();
            if self.actors_are_faster(&engine, bytes) {
                self.wake_actors(&mut engine);
                drop(engine);
                return signal.wait(deadline);
            }
        }
        let guard = FailOnPanic(self);
        let outcome = self.drive_and_wait(signal, deadline);
        std::mem::forget(guard);
        outcome
    }
}
