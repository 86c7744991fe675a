//! How a calling thread runs a short call directly.
//!
//! An atomic operation or a reading of the clock costs as much as a hundred other instructions. So this
//! takes only the engine's lock, and reads the precise clock only if the call is long or has to wait.

use crate::record::direct_record;
use crate::{CoreSupply, DataPlane, Ticket};
use allrail_actor::Signal;
use allrail_engine::{Engine, HandOver, Request, Waiter};
use allrail_telemetry::{coarse_nanoseconds, nanoseconds};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// How long a direct call waits for its peers before the engine takes it over. The engine attributes
/// no shorter wait to a peer, so traces lose nothing.
const WAIT_NS: u64 = 100_000;
/// A spinning call reads the clock once in this many looks at a link, which is a few microseconds.
const SPINS_PER_READING: u32 = 64;
/// A call of this size reads the clock at both ends, and so does one whose span is exported. Any other
/// is recorded as taking only the time between its readings while it waits.
const TIMED_BYTES: usize = 16 << 10;

/// What became of a call that was tried directly.
pub(crate) enum Attempt {
    Finished,
    NotBegun,
    /// The engine has the rest of the call, and the caller must drive it until this is set.
    HandedOver(Arc<Signal>),
}

/// The times of one call.
struct CallClock {
    is_crowded: bool,
    /// The first reading and the latest. Zero before the first.
    started: u64,
    latest: u64,
    spins: u32,
}

impl CallClock {
    fn read(&mut self) {
        self.latest = nanoseconds();
        if self.started == 0 {
            self.started = self.latest;
        }
    }
}

impl Waiter for CallClock {
    #[inline]
    fn pause(&mut self) -> bool {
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
        self.latest - self.started < WAIT_NS
    }
}

impl DataPlane {
    /// Runs a call directly and records it, if it can.
    ///
    /// # Safety
    /// As for [`call`](Self::call), until the call has finished.
    #[inline(always)]
    pub(crate) unsafe fn run_directly(&self, request: &Request<'_>) -> Attempt {
        let caller = self.recorder.caller();
        let mut engine = self.engine.lock();
        // A direct call reads only its own links, so now and then a call takes the way that reads all.
        if engine.now >= self.next_read_at.load(Relaxed) || self.rail_spans {
            return Attempt::NotBegun;
        }
        self.borrowed.store(true, Relaxed);
        self.set_callers_drive(true, &mut engine);
        let is_crowded = self.core_supply() == CoreSupply::Crowded;
        let mut clock = CallClock { is_crowded, started: 0, latest: 0, spins: 0 };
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
                let started = if clock.started == 0 { nanoseconds() } else { clock.started };
                // SAFETY: the caller's promise.
                return unsafe {
                    hand_over(&mut engine, request, Ticket::new(started, caller, None), rest)
                };
            }
            Err(_) => return Attempt::NotBegun,
        };
        if is_timed {
            clock.read();
        } else if clock.started == 0 {
            clock.started = engine.now.max(coarse_nanoseconds());
            clock.latest = clock.started;
        }
        engine.now = clock.latest;
        self.recorder.push(direct_record(request, call, [clock.started, clock.latest], caller));
        if engine.has_work() {
            drop(engine);
            self.send_pending();
        }
        Attempt::Finished
    }
}

/// # Safety
/// As for [`Engine::take_over`].
#[cold]
unsafe fn hand_over(
    engine: &mut Engine<Ticket>,
    request: &Request<'_>,
    ticket: Ticket,
    rest: HandOver,
) -> Attempt {
    let signal = Arc::new(Signal::default());
    engine.now = ticket.started;
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        engine.take_over(request, Ticket { waiter: Some(signal.clone()), ..ticket }, rest)
    };
    if let Err(error) = outcome {
        signal.set(Err(error));
    }
    Attempt::HandedOver(signal)
}
