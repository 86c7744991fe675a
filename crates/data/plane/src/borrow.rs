//! How a calling thread borrows the engine and the rails, and drives them itself.

use crate::direct::Attempt;
use crate::rails::AllRails;
use crate::ticket::Wakeups;
use crate::{CoreSupply, DataPlane, PlaneEvent, Ticket};
use allrail_actor::{Signal, Waiter};
use allrail_engine::{Engine, Request, SHORT_MESSAGE_BYTES};
use allrail_telemetry::nanoseconds;
use allrail_types::{Error, ErrorKind, Operation, Result};
use parking_lot::MutexGuard;
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// How long a thread keeps the locks before others get a chance at them.
const SLICE_NS: u64 = 100_000;
/// How long a thread spins with nothing moving before it sleeps. Waking takes about 50 µs, which is
/// little compared with this.
const SPIN_NS: u64 = 1_000_000;
const CROWDED_SPIN_NS: u64 = 500_000;
/// A send can finish without reading the rails. They are read this often anyway, for acknowledgements.
const READ_PERIOD_NS: u64 = 1_000_000;
/// The time limit of [`DataPlane::read_arrived_data`], since surviving ranks may go on sending.
const LAST_READ_NS: u64 = 100_000_000;
/// A call of this size is worth handing to rail actors that have threads of their own.
const BULK_BYTES: usize = 4 << 20;

/// A longer batch is not run directly, since its receives would then wait one after another.
const MAX_DIRECT_BATCH: usize = 16;

/// All the locks, and the wake-ups that must wait until they are released. Fields drop in this order.
pub(crate) struct Borrow<'a> {
    plane: &'a DataPlane,
    pub engine: MutexGuard<'a, Engine<Ticket>>,
    rails: AllRails<'a>,
    wakeups: Wakeups,
}

/// A call that the driving thread has submitted itself. It needs no waiter while that holds the locks.
enum OwnCall {
    /// The call's handle in the engine.
    Running(u32),
    Finished(Result<()>),
}

#[derive(PartialEq)]
enum SliceEnd {
    /// All of the thread's own calls have ended.
    Finished,
    Moved,
    Idle,
}

impl<'a> Borrow<'a> {
    #[inline]
    fn new(plane: &'a DataPlane) -> Self {
        let rails = plane.rails.lock();
        let mut engine = plane.engine.lock();
        plane.borrowed.store(true, Relaxed);
        plane.set_callers_drive(true, &mut engine);
        Self { plane, engine, rails, wakeups: Wakeups::default() }
    }

    /// Takes all the locks, if every one is free.
    pub fn try_new(plane: &'a DataPlane) -> Option<Self> {
        let rails = plane.rails.try_lock()?;
        Some(Self { plane, engine: plane.engine.try_lock()?, rails, wakeups: Wakeups::default() })
    }

    /// Runs the steps that can run, and sends all that can be sent.
    #[inline]
    fn send(&mut self) -> bool {
        let engine = &mut *self.engine;
        if self.plane.dispatched.load(Relaxed) {
            self.plane.dispatched.store(false, Relaxed);
            let outboxes = self.plane.outboxes.iter().zip(self.rails.iter_mut());
            outboxes.for_each(|(outbox, rail)| outbox.post(rail, engine));
        }
        let mut progress = engine.has_work() && engine.advance();
        while engine.has_work()
            && let Some((rail, transfer)) = engine.next_transfer()
        {
            // SAFETY: the engine keeps a transfer's memory until it hears back, or its link ends.
            unsafe { allrail_rail::submit(self.rails.get(rail), transfer, engine) };
            progress = true;
        }
        self.rails.iter_mut().for_each(|rail| progress |= rail.flush(engine));
        progress | (engine.has_work() && engine.advance())
    }

    #[inline]
    fn receive(&mut self) -> bool {
        self.rails
            .iter_mut()
            .fold(false, |progress, rail| rail.receive(&mut *self.engine) | progress)
    }

    /// Receives and sends once, without waiting. Returns whether anything happened.
    pub fn poll(&mut self) -> bool {
        self.engine.now = nanoseconds();
        let progress = self.receive() | self.send();
        self.plane.collect_finished(&mut self.engine, &mut self.wakeups);
        progress
    }

    /// Drives until all `own` calls have ended, a call with a waiter has ended, or the time `end` has
    /// passed. An idle loop spins only if `may_spin`, and otherwise yields: after an idle slice, the
    /// peer may well be waiting for this very core.
    #[inline]
    fn drive(&mut self, own: &mut [OwnCall], end: u64, may_spin: bool) -> SliceEnd {
        let spin = may_spin && self.plane.core_supply() != CoreSupply::Crowded;
        let mut moved = false;
        let mut effort = 0;
        let mut progress = true;
        if self.engine.now >= self.plane.next_read_at.load(Relaxed) {
            self.plane.next_read_at.store(self.engine.now + READ_PERIOD_NS, Relaxed);
            moved = self.receive();
        }
        let mut running = own.iter().filter(|own| matches!(own, OwnCall::Running(_))).count();
        loop {
            if progress || self.rails.iter_mut().any(|rail| rail.backlogged()) {
                moved |= self.send();
                self.plane.collect_finished_with(
                    &mut self.engine,
                    &mut self.wakeups,
                    |index, outcome| {
                        own[index] = OwnCall::Finished(outcome);
                        running -= 1;
                    },
                );
                if running == 0 && !own.is_empty() {
                    return SliceEnd::Finished;
                }
                if !self.wakeups.is_empty() {
                    return SliceEnd::Moved;
                }
            }
            progress = self.receive() || self.engine.has_work();
            moved |= progress;
            if !progress {
                if spin { std::hint::spin_loop() } else { self.plane.yield_core() }
            }
            // Reading the clock costs more than an idle iteration, so do it only now and then.
            effort += if progress || !spin { 16 } else { 1 };
            if effort >= 64 {
                effort = 0;
                self.engine.now = nanoseconds();
                if self.engine.now >= end {
                    return if moved { SliceEnd::Moved } else { SliceEnd::Idle };
                }
            }
        }
    }

    /// Gives a call a waiter, so that the locks can be released.
    fn signal_for(&mut self, own: OwnCall) -> Arc<Signal> {
        let signal = Arc::new(Signal::default());
        match own {
            OwnCall::Running(handle) => self.engine.ticket(handle).waiter = Some(signal.clone()),
            OwnCall::Finished(outcome) => signal.set(outcome),
        }
        signal
    }

    /// Stops driving. The actors take over if anything is left to do.
    #[inline]
    fn finish(&mut self) {
        if self.engine.is_busy()
            || self.engine.has_work()
            || self.rails.iter_mut().any(|rail| rail.backlogged())
        {
            self.plane.set_callers_drive(false, &mut self.engine);
        }
    }

    /// Releases the locks before a wait. If a call has just ended, the thread may not drive again, so
    /// this hands any remaining work to the actors.
    fn pause(mut self) {
        self.plane.collect_finished(&mut self.engine, &mut self.wakeups);
        if !self.wakeups.is_empty() {
            self.finish();
        }
        self.unlock_fair();
    }

    /// Releases the locks to whoever has waited longest.
    fn unlock_fair(self) {
        MutexGuard::unlock_fair(self.engine);
        self.rails.unlock_fair();
    }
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

impl DataPlane {
    /// Reads the frames that wait in the rails. The news that a rank has exited may overtake its last
    /// frames.
    pub fn read_arrived_data(&self) {
        let rails = self.rails.lock();
        let engine = self.engine.lock();
        let mut borrow = Borrow { plane: self, engine, rails, wakeups: Wakeups::default() };
        let end = nanoseconds() + LAST_READ_NS;
        while borrow.poll() && borrow.engine.now < end {}
    }

    /// Makes a call, and drives it to its end.
    ///
    /// # Safety
    /// Until this returns, the request's input must be readable and unchanged, and its output must
    /// be the call's alone.
    #[inline]
    pub unsafe fn call(&self, request: &Request<'_>) -> Result<()> {
        let guard = FailOnPanic(self);
        // SAFETY: the caller's promise, which `guard` keeps true in a panic.
        let outcome = unsafe { self.call_unguarded(request) };
        std::mem::forget(guard);
        outcome
    }

    #[inline]
    unsafe fn call_unguarded(&self, request: &Request<'_>) -> Result<()> {
        // SAFETY: the caller's promise. Each arm returns only once the call has finished.
        unsafe {
            match self.run_directly(request) {
                Attempt::Finished => Ok(()),
                Attempt::NotBegun => self.call_in_engine(request),
                Attempt::HandedOver(signal) => self
                    .drive_and_wait(&signal, None)
                    .expect("a wait with no deadline has an outcome"),
            }
        }
    }

    /// Sends the acknowledgements that direct calls have made due.
    #[cold]
    pub(crate) fn send_pending(&self) {
        let mut borrow = Borrow::new(self);
        borrow.send();
        self.collect_finished(&mut borrow.engine, &mut borrow.wakeups);
        borrow.finish();
    }

    #[inline(never)]
    unsafe fn call_in_engine(&self, request: &Request<'_>) -> Result<()> {
        let started = nanoseconds();
        let ticket = Ticket::new(started, self.recorder.caller(), None);
        let bulk =
            request.memory.output.len() >= BULK_BYTES && self.core_supply() == CoreSupply::Spare;
        let mut borrow = Borrow::new(self);
        borrow.engine.now = started;
        // SAFETY: the caller's promise; every path below returns only once the call has finished.
        let handle =
            unsafe { borrow.engine.submit(request, ticket) }.inspect_err(|_| borrow.finish())?;
        let early_messages = borrow.engine.early_messages();
        // One thread is as fast as the actors, unless they can work on several rails in parallel.
        let delegate = bulk && borrow.engine.rails_in_use() > 1;
        let mut own = OwnCall::Running(handle);
        if !delegate {
            borrow.drive(std::slice::from_mut(&mut own), started + SLICE_NS, true);
        }
        // A peer that is sending messages meanwhile would be held up by direct calls, which do not read them.
        if borrow.engine.early_messages() != early_messages && !request.call.operation.is_message()
        {
            self.next_read_at.store(0, Relaxed);
        }
        if let OwnCall::Finished(outcome) = own {
            borrow.finish();
            return outcome;
        }
        let signal = borrow.signal_for(own);
        if delegate {
            self.set_callers_drive(false, &mut borrow.engine);
        }
        borrow.pause();
        let outcome = if delegate { signal.wait(None) } else { self.drive_and_wait(&signal, None) };
        outcome.expect("a wait with no deadline has an outcome")
    }

    /// Queues a call for the actors.
    ///
    /// # Safety
    /// `waiter` must own the request's memory, and give nobody else access until its signal is set.
    pub unsafe fn queue(&self, request: &Request<'_>, waiter: Arc<dyn Waiter>) -> Result<()> {
        let ticket = Ticket::new(nanoseconds(), self.recorder.caller(), Some(waiter));
        let mut engine = self.engine.lock();
        engine.now = ticket.started;
        // SAFETY: the ticket keeps the waiter, and so the memory, until the call has finished.
        unsafe { engine.submit(request, ticket) }?;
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
        if messages.len() <= MAX_DIRECT_BATCH && messages.iter().all(is_short) {
            let finishes = |&index: &usize| {
                // SAFETY: the caller's promise. A message is one frame, so it is never handed over halfway.
                matches!(unsafe { self.run_directly(&messages[index]) }, Attempt::Finished)
            };
            finished = std::iter::from_fn(|| rest.next_if(finishes)).count();
        }
        if finished > 0 && finished == messages.len() {
            return Ok(Vec::new());
        }
        let started = nanoseconds();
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
            let ticket = Ticket { batch_index: index, ..Ticket::new(started, caller, None) };
            // SAFETY: the caller's promise.
            let handle = unsafe { borrow.engine.submit(request, ticket) };
            own[index] =
                handle.map_or_else(|error| OwnCall::Finished(Err(error)), OwnCall::Running);
        }
        if own.is_empty() || borrow.drive(&mut own, started + SLICE_NS, true) == SliceEnd::Finished
        {
            borrow.finish();
            if own.iter().all(|own| matches!(own, OwnCall::Finished(Ok(())))) {
                return Ok(Vec::new());
            }
        }
        let signals = own.into_iter().map(|own| borrow.signal_for(own)).collect();
        borrow.pause();
        Ok(signals)
    }

    fn wake_actors(&self, engine: &mut Engine<Ticket>) {
        if self.callers_drive() {
            self.set_callers_drive(false, engine);
        } else {
            self.tell(PlaneEvent::Progressed);
        }
    }

    /// Waits for a queued call's signal or for `deadline`, driving for as long as things move.
    pub fn wait(&self, signal: &Signal, deadline: Option<Instant>) -> Option<Result<()>> {
        if self.core_supply() == CoreSupply::Spare && signal.get().is_none() {
            let mut engine = self.engine.lock();
            if engine.rails_in_use() > 1 {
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

    /// Lets another thread run. Moves to another core if this one stays shared though there are enough.
    #[cold]
    fn yield_core(&self) {
        if self.core_supply() == CoreSupply::Crowded {
            std::thread::yield_now()
        } else {
            crate::cores::yield_or_move()
        }
    }

    fn drive_and_wait(&self, signal: &Signal, deadline: Option<Instant>) -> Option<Result<()>> {
        if let Some(outcome) = signal.get() {
            return Some(outcome);
        }
        let spin =
            if self.core_supply() == CoreSupply::Crowded { CROWDED_SPIN_NS } else { SPIN_NS };
        let mut moved_at = nanoseconds();
        let mut may_spin = true;
        loop {
            let mut borrow = Borrow::new(self);
            if signal.get().is_none() {
                let now = nanoseconds();
                borrow.engine.now = now;
                may_spin = borrow.drive(&mut [], now + SLICE_NS, may_spin) != SliceEnd::Idle;
            }
            let now = nanoseconds();
            moved_at = if may_spin { now } else { moved_at };
            let last = signal.get().is_some()
                || borrow.wakeups.has(signal)
                || now - moved_at >= spin
                || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if last {
                borrow.finish();
            }
            borrow.unlock_fair();
            if last {
                return signal.wait(deadline);
            }
        }
    }
}
