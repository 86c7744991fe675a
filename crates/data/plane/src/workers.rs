//! The workers: threads that run the engine's tasks, and that help the rails with long frames.

use crate::{DataPlane, PlaneEvent};
use actix::prelude::*;
use allrail_actor::PanicGuard;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// How long an idle worker waits for more before it sleeps. A few pieces take this long.
const LINGER: Duration = Duration::from_micros(100);
/// If more tasks than this wait for each worker, whoever adds one runs it. That bounds the memory
/// of the pieces that wait.
const TASKS_PER_WORKER: usize = 2;

/// Wakes a worker.
#[derive(Message)]
#[rtype(result = "()")]
struct Help;

/// Work that a rail's thread is running, and that workers may join in.
struct SharedWork<'a> {
    run: &'a (dyn Fn() + Sync),
    /// How many workers are running it.
    helpers: AtomicUsize,
}

/// Lets one worker join in. The work's owner withdraws its invitations before it frees the work.
struct Invitation(*const SharedWork<'static>);

// SAFETY: `SharedWork` is `Sync`.
unsafe impl Send for Invitation {}

#[derive(Default)]
struct State {
    invitations: Vec<Invitation>,
    asleep: Vec<Recipient<Help>>,
}

/// What the workers of one rank share.
#[derive(Default)]
pub struct Workers {
    state: Mutex<State>,
    count: AtomicUsize,
    /// How many workers are awake and have nothing to do.
    idle: AtomicUsize,
    /// How many invitations and tasks wait. An idle worker watches these, and so takes no lock.
    invitations: AtomicUsize,
    tasks: AtomicUsize,
}

impl Workers {
    #[inline]
    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// How many tasks may wait for the workers.
    pub fn capacity(&self) -> usize {
        TASKS_PER_WORKER * self.count()
    }

    /// Call this under the engine's lock.
    pub fn set_waiting_tasks(&self, tasks: usize) {
        if self.tasks.load(Relaxed) != tasks {
            self.tasks.store(tasks, Relaxed);
        }
    }

    fn waiting(&self) -> usize {
        self.invitations.load(Relaxed) + self.tasks.load(Relaxed)
    }

    /// Wakes a worker for each invitation or task that no idle one will take.
    pub fn wake(&self) {
        let mut state = self.state.lock();
        while self.idle.load(Relaxed) < self.waiting()
            && let Some(worker) = state.asleep.pop()
        {
            self.idle.fetch_add(1, Relaxed);
            worker.do_send(Help);
        }
    }

    /// Runs `run` on this thread and on up to `others` workers, until all of those runs have ended.
    pub fn share(&self, others: usize, run: &(dyn Fn() + Sync)) {
        let work = SharedWork { run, helpers: AtomicUsize::new(0) };
        let _withdrawal = Withdrawal(self, &work);
        let invite = |_| Invitation(std::ptr::from_ref(&work).cast());
        self.edit_invitations(|all| all.extend((0..others.min(self.count())).map(invite)));
        self.wake();
        run();
    }

    fn edit_invitations<T>(&self, edit: impl FnOnce(&mut Vec<Invitation>) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = edit(&mut state.invitations);
        self.invitations.store(state.invitations.len(), Relaxed);
        outcome
    }

    /// Joins in a rail's work, if there is an invitation. Returns whether there was.
    fn accept_invitation(&self) -> bool {
        let accept = |all: &mut Vec<Invitation>| {
            // SAFETY: the invitation is not withdrawn, and its owner then waits for this helper.
            let work = unsafe { &*all.pop()?.0 };
            work.helpers.fetch_add(1, Relaxed);
            Some((work.run, Departure(&raw const work.helpers)))
        };
        let is_invited = self.invitations.load(Relaxed) > 0;
        let accepted = is_invited.then(|| self.edit_invitations(accept)).flatten();
        accepted.map(|(run, _departure)| run()).is_some()
    }

    /// Marks an idle worker as asleep, unless work has come. Returns whether it may sleep.
    fn try_sleep(&self, worker: &Addr<Worker>) -> bool {
        let mut state = self.state.lock();
        let may_sleep = self.waiting() == 0;
        if may_sleep {
            self.idle.fetch_sub(1, Relaxed);
            state.asleep.push(worker.clone().recipient());
        }
        may_sleep
    }
}

/// Withdraws the invitations to some work and waits for its helpers, even in a panic.
struct Withdrawal<'a>(&'a Workers, &'a SharedWork<'a>);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        let Self(workers, work) = *self;
        workers.edit_invitations(|all| all.retain(|other| !std::ptr::addr_eq(other.0, work)));
        while work.helpers.load(Acquire) > 0 {
            std::thread::yield_now();
        }
    }
}

/// Counts a helper out, even in a panic.
struct Departure(*const AtomicUsize);

impl Drop for Departure {
    fn drop(&mut self) {
        // SAFETY: the work's owner keeps the counter until it is zero.
        unsafe { &*self.0 }.fetch_sub(1, Release);
    }
}

/// The actor of one worker. It needs a thread of its own.
pub struct Worker {
    plane: Arc<DataPlane>,
    /// Its own address, since actix stops an actor that has none left.
    address: Addr<Self>,
    _panic_guard: PanicGuard,
}

impl Worker {
    /// Starts a worker of `plane` on `thread`.
    pub fn start_on(thread: &ArbiterHandle, plane: Arc<DataPlane>, panic_guard: PanicGuard) {
        let own_plane = plane.clone();
        let address = Self::start_in_arbiter(thread, |context| Self {
            plane: own_plane,
            address: context.address(),
            _panic_guard: panic_guard,
        });
        plane.workers.state.lock().asleep.push(address.recipient());
        plane.workers.count.fetch_add(1, Relaxed);
    }
}

impl Actor for Worker {
    type Context = Context<Self>;
}

impl Handler<Help> for Worker {
    type Result = ();

    fn handle(&mut self, _: Help, _: &mut Context<Self>) {
        let workers = &self.plane.workers;
        let mut worked_at = Instant::now();
        while worked_at.elapsed() < LINGER || !workers.try_sleep(&self.address) {
            if workers.waiting() == 0 {
                std::thread::yield_now();
                continue;
            }
            workers.idle.fetch_sub(1, Relaxed);
            // An invitation comes first, since its rail does nothing else meanwhile.
            if !workers.accept_invitation() && self.plane.run_task() == Some(true) {
                self.plane.tell(PlaneEvent::Progressed);
            }
            workers.idle.fetch_add(1, Relaxed);
            worked_at = Instant::now();
        }
    }
}
