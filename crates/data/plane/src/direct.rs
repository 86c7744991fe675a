//! How a calling thread runs a short call directly.
//!
//! An atomic operation or a reading of the clock costs as much as a hundred other instructions. So this
//! takes only the engine's lock, and reads the precise clock only if the call is long or has to wait.

use crate::record::direct_record;
use crate::{CoreSupply, DataPlane, Mode, Ticket};
use allrail_actor::Waiter;
use allrail_engine::{Engine, HandOver, Patience, Request};
use allrail_telemetry::{coarse_nanoseconds, nanoseconds};
use allrail_types::Operation;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// How long a direct call waits for its peers before the engine takes it over. The engine attributes
/// no shorter wait to a peer, so traces lose nothing.
const WAIT_NS: u64 = 100_000;
/// The same for a queued call. Waking an actor would take the caller about as long.
const QUEUED_WAIT_NS: u64 = 3_000;
/// A spinning call reads the clock once in this many looks at a link, which is a few microseconds.
const SPINS_PER_READING: u32 = 64;
/// A call of this size reads the clock at both ends, and so does one whose span is exported. Any other
/// is recorded as taking only the time between its readings while it waits.
const TIMED_BYTES: usize = 16 << 10;

/// What became of a call that was tried directly.
pub(crate) enum Attempt<W> {
    Finished,
    /// Nothing has been sent or read. The call has been waiting since this time, if it has waited.
    NotBegun(Option<u64>),
    /// The engine has the rest of the call, and will set this waiter's signal.
    HandedOver(Arc<W>),
}

/// The times of one call.
struct CallClock {
    is_crowded: bool,
    /// How long the call may wait, in nanoseconds.
    limit: u64,
    /// The first reading and the latest. Zero before the first.
    started: u64,
    latest: u64,
    spins: u32,
}

impl CallClock {
    fn first_reading(&self) -> Option<u64> {
        (self.started != 0).then_some(self.started)
    }

    fn read(&mut self) {
        self.latest = nanoseconds();
        if self.started == 0 {
            self.started = self.latest;
        }
    }
}

impl Patience for CallClock {
    #[inline]
    fn pause(&mut self) -> bool {
        if self.limit == 0 {
            return false;
        }
        self.spins += 1;
        if self.is_crowded {
            if self.started == 0 {
                self.read();
            }
            std::thread::yield_now();
        } else if !self.spins.is_multiple_of(SPINS_PER_READING) {
            std::hint::spin_loop();
            return true;
        }
        self.read();
        self.latest - self.started < self.limit
    }
}

impl DataPlane {
    /// Runs a call directly and records it, if it can.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(always)]
    pub(crate) unsafe fn run_directly<W: Waiter + 'static>(
        &self,
        request: &Request<'_>,
        mode: Mode,
        waiter: impl Fn() -> Arc<W>,
    ) -> Attempt<W> {
        let caller = self.recorder.caller();
        let mut engine = self.engine.lock();
        // A direct call reads only its own links, so now and then a call takes the way that reads all.
        if engine.now >= self.next_read_at.load(Relaxed) || self.rail_spans {
            return Attempt::NotBegun(None);
        }
        let is_crowded = self.core_supply() == CoreSupply::Crowded;
        let limit = match mode {
            Mode::Blocking => WAIT_NS,
            // The send that a posted receive waits for is usually made only afterwards.
            Mode::Queued if is_crowded || request.call.operation == Operation::Receive => 0,
            Mode::Queued => QUEUED_WAIT_NS,
        };
        let mut clock = CallClock { is_crowded, limit, started: 0, latest: 0, spins: 0 };
        let is_timed = request.memory.bytes() >= TIMED_BYTES || self.recorder.is_exported();
        if is_timed {
            clock.read();
        }
        // SAFETY: the caller's promise, and this thread has the engine's lock.
        let outcome = unsafe {
            engine.run_directly(request, &mut self.rails.under_engine_lock(), &mut clock)
        };
        let call = match outcome {
            Ok(call) => call,
            Err(rest) if rest.has_begun() => {
                let started = clock.first_reading().unwrap_or_else(nanoseconds);
                let ticket = Ticket::new(started, caller, mode);
                let waiter = waiter();
                // SAFETY: the caller's promise.
                unsafe { self.hand_over(&mut engine, request, ticket, rest, waiter.clone()) };
                return Attempt::HandedOver(waiter);
            }
            Err(_) => return Attempt::NotBegun(clock.first_reading()),
        };
        if is_timed {
            clock.read();
        } else if clock.started == 0 {
            clock.started = engine.now.max(coarse_nanoseconds());
            clock.latest = clock.started;
        }
        engine.now = clock.latest;
        self.borrowed.store(true, Relaxed);
        self.set_callers_drive(true, &mut engine);
        self.recorder.push(direct_record(
            request,
            call,
            mode,
            [clock.started, clock.latest],
            caller,
        ));
        if engine.has_work() {
            drop(engine);
            self.send_pending();
        }
        Attempt::Finished
    }

    /// # Safety
    /// As for [`Engine::take_over`].
    #[cold]
    unsafe fn hand_over(
        &self,
        engine: &mut Engine<Ticket>,
        request: &Request<'_>,
        mut ticket: Ticket,
        rest: HandOver,
        waiter: Arc<dyn Waiter>,
    ) {
        let is_queued = ticket.queued;
        engine.now = ticket.started;
        ticket.waiter = Some(waiter.clone());
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { engine.take_over(request, ticket, rest) } {
            // Nobody can be waiting yet, so this runs no code of the user's under the lock.
            waiter.signal().set(Err(error));
        } else if is_queued {
            self.wake_actors(engine);
        }
    }
}
