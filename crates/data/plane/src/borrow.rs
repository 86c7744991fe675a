//! How a calling thread borrows the engine and the rails, and drives them itself.

use crate::rails::AllRails;
use crate::ticket::Wakeups;
use crate::{CoreSupply, DataPlane, Ticket};
use allrail_actor::Signal;
use allrail_engine::Engine;
use allrail_telemetry::nanoseconds;
use allrail_types::Result;
use parking_lot::MutexGuard;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// How long a thread keeps the locks before others get a chance at them.
pub(crate) const SLICE_NS: u64 = 100_000;
/// How long a thread spins with nothing moving before it sleeps. Waking takes about 50 µs, which is
/// little compared with this.
const SPIN_NS: u64 = 1_000_000;
/// The same with more ranks than cores. The thread then yields, which holds up no other, and a long
/// message may have to pass several ranks before it gets here.
const CROWDED_SPIN_NS: u64 = 2_000_000;
/// A send can finish without reading the rails. They are read this often anyway, for acknowledgements.
pub(crate) const READ_PERIOD_NS: u64 = 1_000_000;
/// The time limit of [`DataPlane::read_arrived_data`], since surviving ranks may go on sending.
const LAST_READ_NS: u64 = 100_000_000;

/// All the locks, and the wake-ups that must wait until they are released. Fields drop in this order.
pub(crate) struct Borrow<'a> {
    plane: &'a DataPlane,
    pub engine: MutexGuard<'a, Engine<Ticket>>,
    rails: AllRails<'a>,
    wakeups: Wakeups,
}

/// A call that the driving thread has submitted itself. It needs no waiter while that holds the locks.
pub(crate) enum OwnCall {
    /// The call's handle in the engine.
    Running(u32),
    Finished(Result<()>),
}

#[derive(PartialEq)]
pub(crate) enum SliceEnd {
    /// All of the thread's own calls have ended.
    Finished,
    Moved,
    Idle,
}

impl<'a> Borrow<'a> {
    #[inline]
    pub fn new(plane: &'a DataPlane) -> Self {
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
    pub fn drive(&mut self, own: &mut [OwnCall], end: u64, may_spin: bool) -> SliceEnd {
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
    pub fn signal_for(&mut self, own: OwnCall) -> Arc<Signal> {
        let signal = Arc::new(Signal::default());
        match own {
            OwnCall::Running(handle) => self.engine.ticket(handle).waiter = Some(signal.clone()),
            OwnCall::Finished(outcome) => signal.set(outcome),
        }
        signal
    }

    /// Stops driving. The actors take over if anything is left to do.
    #[inline]
    pub fn finish(&mut self) {
        if self.engine.is_busy()
            || self.engine.has_work()
            || self.rails.iter_mut().any(|rail| rail.backlogged())
        {
            self.plane.set_callers_drive(false, &mut self.engine);
        }
    }

    /// Releases the locks before a wait. If a call has just ended, the thread may not drive again, so
    /// this hands any remaining work to the actors.
    pub fn pause(mut self) {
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

impl DataPlane {
    /// Reads the frames that wait in the rails. The news that a rank has exited may overtake its last
    /// frames.
    pub fn read_arrived_data(&self) {
        let rails = self.rails.lock();
        let no_tasks = self.running_tasks.write();
        let engine = self.engine.lock();
        drop(no_tasks);
        let mut borrow = Borrow { plane: self, engine, rails, wakeups: Wakeups::default() };
        let end = nanoseconds() + LAST_READ_NS;
        while borrow.poll() && borrow.engine.now < end {}
    }

    /// Sends the acknowledgements that direct calls have made due.
    #[cold]
    pub(crate) fn send_pending(&self) {
        let mut borrow = Borrow::new(self);
        borrow.send();
        self.collect_finished(&mut borrow.engine, &mut borrow.wakeups);
        borrow.finish();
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

    /// Drives for as long as things move, and then sleeps, until `signal` is set or `deadline` passes.
    pub(crate) fn drive_and_wait(
        &self,
        signal: &Signal,
        deadline: Option<Instant>,
    ) -> Option<Result<()>> {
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
