//! How the scheduler and the rail actors drive the engine.

use crate::borrow::Borrow;
use crate::ticket::Wakeups;
use crate::{DataPlane, PlaneEvent, Ticket};
use allrail_engine::Engine;
use allrail_rail::{LinkId, Rail, Sink, Span};
use allrail_telemetry::nanoseconds;
use allrail_wire::Header;
use parking_lot::{Mutex, MutexGuard};
use std::io;
use std::sync::atomic::Ordering::Relaxed;

impl DataPlane {
    /// Advances the engine, and puts its transfers into the rails' outboxes. Calls `wake` for each rail
    /// whose outbox was empty. Returns whether the engine has more work.
    pub fn dispatch(&self, wake: impl FnMut(usize)) -> bool {
        let mut wakeups = Wakeups::default();
        let mut engine = self.engine.lock();
        engine.now = nanoseconds();
        engine.advance();
        let mut rails = Vec::new();
        while let Some((rail, transfer)) = engine.next_transfer() {
            self.dispatched.store(true, Relaxed);
            rails.extend(self.outboxes[rail].push(transfer).then_some(rail));
        }
        rails.into_iter().for_each(wake);
        self.collect_finished(&mut engine, &mut wakeups);
        engine.has_work()
    }

    /// Runs `work` on one rail, which reports to the engine through the sink.
    pub fn with_rail<T>(
        &self,
        rail: usize,
        work: impl FnOnce(&mut dyn Rail, &mut dyn Sink) -> T,
    ) -> T {
        let is_lossless = self.lossless[rail];
        let mut rail = self.rails.one(rail).lock();
        if is_lossless {
            // A direct call may still be using the rail. Any later one sees that it is locked.
            drop(self.engine.lock());
        }
        let mut sink = SharedEngine { engine: &self.engine, reported: false };
        let outcome = work(&mut **rail, &mut sink);
        if sink.reported {
            self.tell(PlaneEvent::Progressed);
        }
        outcome
    }

    /// Sends what [`dispatch`](Self::dispatch) has put into a rail's outbox.
    pub fn post_outbox(&self, index: usize) {
        self.with_rail(index, |rail, sink| {
            self.outboxes[index].post(rail, sink);
            rail.flush(sink);
        });
    }

    /// Updates the health of the links that may be silent, and then runs `watch` on the engine.
    pub fn watch<T>(&self, watch: impl FnOnce(&mut Engine<Ticket>) -> T) -> T {
        self.check_links();
        let mut wakeups = Wakeups::default();
        let mut engine = self.engine.lock();
        let outcome = watch(&mut engine);
        self.collect_finished(&mut engine, &mut wakeups);
        outcome
    }

    /// Whether a caller has driven the engine since the last call of this method.
    pub fn was_borrowed(&self) -> bool {
        self.borrowed.swap(false, Relaxed)
    }

    /// Polls once on behalf of callers that have stopped driving. The actors then take over, if
    /// anything moved or if `take_over` is set. Returns false if a caller holds the locks.
    pub fn poll_for_callers(&self, take_over: bool) -> bool {
        let Some(mut borrow) = Borrow::try_new(self) else { return false };
        if borrow.poll() || take_over {
            self.set_callers_drive(false, &mut borrow.engine);
        }
        true
    }

    /// Makes the actors the drivers.
    pub fn hand_to_actors(&self) {
        self.set_callers_drive(false, &mut self.engine.lock());
    }
}

/// A sink that locks the engine only for each report, so that rails can make system calls in parallel.
struct SharedEngine<'a> {
    engine: &'a Mutex<Engine<Ticket>>,
    reported: bool,
}

impl SharedEngine<'_> {
    fn lock(&mut self) -> MutexGuard<'_, Engine<Ticket>> {
        self.reported = true;
        let mut engine = self.engine.lock();
        engine.now = nanoseconds();
        engine
    }
}

impl Sink for SharedEngine<'_> {
    fn frame(&mut self, link: LinkId, header: &Header, payload: &[u8]) {
        self.lock().frame(link, header, payload);
    }

    fn lent(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        is_intact: &dyn Fn() -> bool,
    ) {
        self.lock().lent(link, header, payload, is_intact);
    }

    fn place(&mut self, link: LinkId, header: &Header) -> Span {
        self.lock().place(link, header)
    }

    fn claim(&mut self, link: LinkId, header: &Header) -> Option<Span> {
        self.engine.lock().claim(link, header)
    }

    fn heard(&mut self, link: LinkId) {
        self.engine.lock().heard(link);
    }

    fn landed(&mut self, link: LinkId, header: &Header) {
        self.lock().landed(link, header);
    }

    fn sent(&mut self, link: LinkId, header: &Header) {
        self.lock().sent(link, header);
    }

    fn down(&mut self, link: LinkId, cause: io::Error) {
        self.lock().down(link, cause);
    }
}
