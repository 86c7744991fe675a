//! How the scheduler and the rail actors drive the engine.

use crate::borrow::Borrow;
use crate::shared_engine::SharedEngine;
use crate::ticket::Wakeups;
use crate::{CoreSupply, DataPlane, PlaneEvent, Ticket, Transfers};
use allrail_engine::{Engine, LEAST_TASK_BYTES};
use allrail_rail::{Rail, Sink};
use allrail_telemetry::nanoseconds;
use smallvec::SmallVec;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

impl DataPlane {
    /// Runs `work` under the engine's lock. With spare cores, long steps become tasks meanwhile.
    pub(crate) fn with_engine<T>(&self, work: impl FnOnce(&mut Engine<Ticket>) -> T) -> T {
        let now = nanoseconds();
        let mut engine = self.engine.lock();
        engine.now = engine.now.max(now);
        engine.task_bytes = (self.core_supply() == CoreSupply::Spare).then_some(LEAST_TASK_BYTES);
        let outcome = work(&mut engine);
        engine.task_bytes = None;
        outcome
    }

    /// Advances the engine, and hands its transfers to the rails' actors and its tasks to the workers.
    /// Runs the tasks that those cannot keep up with. Returns whether the engine has more work.
    pub fn dispatch(&self) -> bool {
        let mut wakeups = Wakeups::default();
        let (has_work, tasks) = self.dispatch_after(&mut wakeups, |_| {});
        drop(wakeups);
        let surplus = tasks.saturating_sub(self.workers.capacity());
        (0..surplus).fold(has_work, |has_work, _| self.run_task().unwrap_or(has_work))
    }

    /// Runs `first` on the engine, and hands out what follows. Returns whether the engine has more work,
    /// and how many tasks wait.
    fn dispatch_after(
        &self,
        wakeups: &mut Wakeups,
        first: impl FnOnce(&mut Engine<Ticket>),
    ) -> (bool, usize) {
        let mut idle_rails = SmallVec::<[usize; 8]>::new();
        let (has_work, tasks) = self.with_engine(|engine| {
            first(engine);
            engine.advance();
            while let Some((rail, transfer)) = engine.next_transfer() {
                self.dispatched.store(true, Relaxed);
                idle_rails.extend(self.outboxes[rail].push(transfer).then_some(rail));
            }
            self.collect_finished(engine, wakeups);
            self.workers.set_waiting_tasks(engine.waiting_tasks());
            (engine.has_work(), engine.waiting_tasks())
        });
        if let Some(rail_actors) = self.rail_actors.get() {
            idle_rails.into_iter().for_each(|rail| rail_actors[rail].do_send(Transfers));
        }
        if tasks > 0 {
            self.workers.wake();
        }
        (has_work || tasks > self.workers.capacity(), tasks)
    }

    /// Runs the oldest task, if there is one. Then returns whether the engine has more work.
    pub(crate) fn run_task(&self) -> Option<bool> {
        let mut wakeups = Wakeups::default();
        let _running = self.running_tasks.read();
        let task = self.with_engine(|engine| {
            let task = engine.take_task();
            self.workers.set_waiting_tasks(engine.waiting_tasks());
            self.collect_finished(engine, &mut wakeups);
            task
        });
        let mut task = task?;
        // SAFETY: the task is this thread's alone, and the plane owns its engine.
        unsafe { task.run() };
        Some(self.dispatch_after(&mut wakeups, |engine| engine.finish_task(task, true)).0)
    }

    /// Runs `work` on one rail, which reports to the engine through the sink. Then dispatches what
    /// follows, since a hop to the scheduler's thread and back would take as long as a piece.
    pub fn with_rail<T>(
        &self,
        rail: usize,
        work: impl FnOnce(&mut dyn Rail, &mut dyn Sink) -> T,
    ) -> T {
        let has_reported = AtomicBool::new(false);
        let mut device = self.rails.one(rail).lock();
        if self.lossless[rail] {
            // A direct call may still be using the rail. Any later one sees that it is locked.
            drop(self.engine.lock());
        }
        let outcome = SharedEngine::run(self, &has_reported, |sink| work(&mut **device, sink));
        drop(device);
        if has_reported.into_inner() {
            let has_work = !self.callers_drive() && self.dispatch();
            // The scheduler must hear of traffic once between two ticks, or it stops watching the links.
            if !self.is_scheduler_told.swap(true, Relaxed) || has_work {
                self.tell(PlaneEvent::Progressed);
            }
        }
        outcome
    }

    /// Has the next report of a rail send a [`PlaneEvent::Progressed`].
    pub fn announce_next_report(&self) {
        self.is_scheduler_told.store(false, Relaxed);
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
