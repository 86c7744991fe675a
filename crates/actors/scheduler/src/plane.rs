//! The engine and the rails, and who is driving them.

use crate::outbox::Outbox;
use crate::rails::Rails;
use crate::scheduler::{Input, Scheduler};
use actix::Addr;
use allrail_actor::{Regroup, Signal, Waiter};
use allrail_engine::{CompletedCalls, Engine, GroupIndex, Rules};
use allrail_grpc::RoundTrip;
use allrail_rail::{Rail, Registry};
use allrail_schedule::Position;
use allrail_telemetry::{Caller, Recorder};
use allrail_types::{Error, GroupId, Member, Rank, Result};
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How long an abort waits to come back from membership.
const ABORT_LIMIT: Duration = Duration::from_secs(2);

/// What travels through the engine with a call.
pub(crate) struct Ticket {
    /// In the records' nanoseconds.
    pub started: u64,
    /// When it is next shown as stuck, and whether its stall has been logged.
    pub stuck_after: u64,
    pub logged: bool,
    pub caller: Caller,
    pub queued: bool,
    /// Its position in its batch.
    pub place: usize,
    /// `None` only while the call's own thread has held the engine ever since submitting it.
    pub waiter: Option<Arc<dyn Waiter>>,
}

impl Ticket {
    #[inline]
    pub fn new(started: u64, caller: Caller, waiter: Option<Arc<dyn Waiter>>) -> Self {
        Self {
            started,
            stuck_after: 0,
            logged: false,
            caller,
            queued: waiter.is_some(),
            place: 0,
            waiter,
        }
    }
}

/// How many cores the ranks of this host have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CoreSupply {
    /// Fewer than ranks: a waiting rank gives way at once.
    Crowded,
    /// One for each rank.
    #[default]
    Even,
    /// Enough for each rail's actor to have a thread.
    Spare,
}

/// Finished calls whose waiters have yet to hear. They are told when this is dropped, which must
/// be with no lock held: waking a task or freeing a buffer runs the user's code.
#[derive(Default)]
pub(crate) struct Wakeups(Vec<(Arc<dyn Waiter>, Result<()>)>);

impl Wakeups {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, signal: &Signal) -> bool {
        self.0.iter().any(|(waiter, _)| std::ptr::eq(waiter.signal(), signal))
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // One that panics must not keep the others from hearing.
            let wake = |(waiter, outcome): (Arc<dyn Waiter>, _)| {
                catch_unwind(AssertUnwindSafe(move || waiter.signal().set(outcome)))
            };
            self.0.drain(..).for_each(|wakeup| drop(wake(wakeup)));
        }
    }
}

/// One member's data plane. Locks are taken in the order of the rails, and the engine's last.
pub struct DataPlane {
    pub(crate) rails: Rails,
    pub(crate) names: Vec<String>,
    pub(crate) registries: Vec<Arc<dyn Registry>>,
    /// One for each rail, and whether any may hold something. That is written under the engine's lock.
    pub(crate) outboxes: Vec<Outbox>,
    pub(crate) dispatched: AtomicBool,
    pub(crate) engine: Mutex<Engine<Ticket>>,
    pub(crate) recorder: Arc<Recorder>,
    /// The job's.
    pub round_trip: RoundTrip,
    pub(crate) scheduler: OnceLock<Addr<Scheduler>>,
    /// A [`CoreSupply`].
    core_supply: AtomicU8,
    /// Whether the actors are resting because callers drive. Written under the engine's lock.
    callers_drive: AtomicBool,
    /// Whether a caller has driven since the scheduler last looked.
    pub(crate) borrowed: AtomicBool,
    /// When a caller is next to read the rails, whether or not its call needs that.
    pub(crate) listen_at: AtomicU64,
    /// Whether each call also gets a record for each rail.
    pub rail_spans: bool,
    /// By rail, the peers to which it is lost at present, and how often that has happened.
    pub(crate) losses: Mutex<Vec<(BTreeSet<Member>, u64)>>,
    /// Zero for none.
    timeout_ns: AtomicU64,
}

impl DataPlane {
    /// The plane of member `me` of `members`. Its rails are in order of preference.
    pub fn new(
        me: Member,
        members: u32,
        rails: Vec<Box<dyn Rail>>,
        recorder: Arc<Recorder>,
    ) -> Self {
        let names: Vec<String> = rails.iter().map(|rail| rail.name().into()).collect();
        Self {
            engine: Mutex::new(Engine::new(me, members, names.clone(), uptime)),
            outboxes: names.iter().map(|_| Outbox::default()).collect(),
            dispatched: AtomicBool::new(false),
            rail_spans: false,
            losses: Mutex::new(vec![Default::default(); names.len()]),
            names,
            registries: rails.iter().filter_map(|rail| rail.registry()).collect(),
            rails: Rails::new(rails),
            recorder,
            round_trip: RoundTrip::default(),
            scheduler: OnceLock::new(),
            core_supply: AtomicU8::new(CoreSupply::Even as u8),
            callers_drive: AtomicBool::new(false),
            borrowed: AtomicBool::new(false),
            listen_at: AtomicU64::new(0),
            timeout_ns: AtomicU64::new(0),
        }
    }

    /// Each rail's name.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Sets what the members agreed on and where each sits, while no call is unfinished. Fails if
    /// the epoch of the rules has ended.
    pub fn configure(&self, rules: Rules, seats: Vec<Position>) -> Result<()> {
        let mut engine = self.engine.lock();
        engine.check_epoch(rules.epoch).map(|()| engine.configure(rules, seats))
    }

    /// Fails if the job has, or this member has closed, or `epoch` has ended.
    pub fn check_epoch(&self, epoch: u32) -> Result<()> {
        let engine = self.engine.lock();
        engine.check_open().and_then(|()| engine.check_epoch(epoch))
    }

    /// Whether `member` has left the job in good order.
    pub fn has_left(&self, member: Member) -> bool {
        self.engine.lock().has_left(member)
    }

    /// Fences the links to the members that are gone, then fails every call.
    pub(crate) fn regroup(&self, Regroup { epoch, tenants, error }: Regroup) {
        let is_gone = |engine: &Engine<Ticket>, peer: Option<Member>| {
            peer.is_some_and(|peer| engine.is_replaced(peer, &tenants))
        };
        self.fence(is_gone, |engine| {
            // SAFETY: those links are fenced.
            unsafe { engine.regroup(epoch, tenants.clone(), error) }
        });
    }

    /// Opens the channels to the new members of `epoch`. Returns false if it must be asked again,
    /// since a call of the epoch before has yet to end.
    pub fn reseat(&self, epoch: u32) -> Result<bool> {
        let mut engine = self.engine.lock();
        engine.check_open()?;
        engine.check_epoch(epoch).map(|()| engine.reseat())
    }

    /// Sets the order of rails, best first.
    pub fn prefer(&self, rails: &[usize]) {
        self.engine.lock().prefer(rails);
    }

    /// How long a call may run.
    pub fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.timeout_ns.load(Relaxed)))
            .filter(|timeout| !timeout.is_zero())
    }

    /// Changes [`timeout`](Self::timeout), for running calls too.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.timeout_ns.store(
            timeout.map_or(0, |timeout| timeout.as_nanos().try_into().unwrap_or(u64::MAX)),
            Relaxed,
        );
    }

    /// Has the queued message with this signal time out now, as if it had had this `timeout`.
    pub fn time_out(&self, signal: &Signal, timeout: Duration) {
        let is_it = |waiter: &Arc<dyn Waiter>| std::ptr::eq(waiter.signal(), signal);
        self.engine.lock().time_out(timeout, |ticket| ticket.waiter.as_ref().is_some_and(is_it));
    }

    /// The first cause of failure, if there has been one.
    pub fn health(&self) -> Result<()> {
        self.engine.lock().health().cloned().map_or(Ok(()), Err)
    }

    /// Whether it can still move frames.
    pub fn is_sound(&self) -> bool {
        !self.engine.lock().has_failed()
    }

    /// Fails if the job has, or this member has closed.
    pub fn check_open(&self) -> Result<()> {
        self.engine.lock().check_open()
    }

    /// Ends the job for `error`, and returns once the others can know.
    pub fn abort(&self, error: Error) {
        self.tell(Input::Report(error.clone()));
        let deadline = Instant::now() + self.round_trip.stretch(ABORT_LIMIT);
        while !self.engine.lock().has_failed() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.fail(error);
    }

    /// Adds a group of `epoch` in which this member has `rank`.
    pub fn add_group(
        &self,
        id: GroupId,
        epoch: u32,
        rank: Rank,
        members: Vec<Member>,
    ) -> GroupIndex {
        self.engine.lock().add_group(id, epoch, rank, members)
    }

    /// Frees a group that has no unfinished call.
    pub fn remove_group(&self, index: GroupIndex) {
        let mut engine = self.engine.lock();
        engine.remove_group(index);
        if engine.has_work() {
            self.tell(Input::Progressed);
        }
    }

    /// How many calls have completed in each group.
    pub fn tally(&self) -> Vec<(GroupId, u64)> {
        self.engine.lock().tally()
    }

    /// Fences every link, then fails every call.
    pub fn fail(&self, error: Error) {
        self.fence(
            |_, _| true,
            |engine| {
                // SAFETY: every link is fenced, and a failed engine takes no new one.
                unsafe { engine.fail(error) }
            },
        );
    }

    /// Fences the links to a member that has left, then fails the calls that need it.
    pub(crate) fn departed(&self, member: Member, tally: CompletedCalls) {
        self.fence(
            |_, peer| peer == Some(member),
            |engine| {
                // SAFETY: its links are fenced, and the engine takes no new one to a leaver.
                unsafe { engine.departed(member, tally) }
            },
        );
    }

    /// Ends this member's own links, once it has left. It goes on relaying.
    pub fn retire(&self) {
        let mut rails = self.rails.lock();
        let mut engine = self.engine.lock();
        for (link, rail, _) in engine.links().filter(|link| link.2.is_some()) {
            rails.get(rail).fence(link);
        }
        // SAFETY: those links are fenced, and a closed channel takes no new one.
        unsafe { engine.retire() };
    }

    /// Fails a call that a peer has given up for want of `leaver`, and those after it.
    pub(crate) fn deserted(&self, group: GroupId, sequence: u64, leaver: Member) {
        let mut wakeups = Wakeups::default();
        let mut engine = self.engine.lock();
        engine.deserted(group, sequence, leaver);
        self.settle(&mut engine, &mut wakeups);
        self.tell(Input::Progressed);
    }

    /// `leads_to` picks the links by their peers.
    fn fence(
        &self,
        leads_to: impl Fn(&Engine<Ticket>, Option<Member>) -> bool,
        then: impl FnOnce(&mut Engine<Ticket>),
    ) {
        let mut wakeups = Wakeups::default();
        let mut rails = self.rails.lock();
        let mut engine = self.engine.lock();
        for (link, rail, _) in engine.links().filter(|link| leads_to(&engine, link.2)) {
            rails.get(rail).fence(link);
        }
        then(&mut engine);
        self.settle(&mut engine, &mut wakeups);
    }

    /// Records finished calls and passes events on.
    pub(crate) fn settle(&self, engine: &mut Engine<Ticket>, wakeups: &mut Wakeups) {
        self.settle_own(engine, wakeups, |_, _| {});
    }

    /// The same, giving `own` the place and outcome of each call that has no waiter.
    #[inline]
    pub(crate) fn settle_own(
        &self,
        engine: &mut Engine<Ticket>,
        wakeups: &mut Wakeups,
        mut own: impl FnMut(usize, Result<()>),
    ) {
        while let Some(finished) = engine.next_finished() {
            self.record(&finished);
            let outcome = finished.error.map_or(Ok(()), Err);
            match finished.ticket.waiter.take() {
                Some(waiter) => wakeups.0.push((waiter, outcome)),
                None => own(finished.ticket.place, outcome),
            }
        }
        while let Some(event) = engine.next_event() {
            self.tell(Input::Event(event));
        }
    }

    #[inline]
    pub(crate) fn core_supply(&self) -> CoreSupply {
        [CoreSupply::Crowded, CoreSupply::Even, CoreSupply::Spare]
            [usize::from(self.core_supply.load(Relaxed)).min(2)]
    }

    pub(crate) fn set_core_supply(&self, core_supply: CoreSupply) {
        self.core_supply.store(core_supply as u8, Relaxed);
    }

    #[inline]
    pub(crate) fn callers_drive(&self) -> bool {
        self.callers_drive.load(Relaxed)
    }

    /// Says who drives from now on, and tells the scheduler if that is news.
    #[inline]
    pub(crate) fn hand_to(&self, callers: bool, _locked: &mut Engine<Ticket>) {
        if self.callers_drive() != callers {
            self.callers_drive.store(callers, Relaxed);
            self.tell(Input::DriverChanged);
        }
    }

    #[cold]
    pub(crate) fn tell(&self, input: Input) {
        if let Some(scheduler) = self.scheduler.get() {
            scheduler.do_send(input);
        }
    }
}

fn uptime() -> Duration {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed()
}
