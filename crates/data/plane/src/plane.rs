//! The engine and the rails, and who is driving them.

use crate::cores::CoreSupply;
use crate::outbox::{Outbox, Transfers};
use crate::rails::Rails;
use crate::record::record_finished;
use crate::ticket::{Ticket, Wakeups};
use crate::workers::Workers;
use actix::{Message, Recipient};
use allrail_actor::{Regroup, Signal, Waiter};
use allrail_engine::{CompletedCalls, Engine, EngineConfig, Event, GroupIndex};
use allrail_grpc::RoundTrip;
use allrail_rail::{Hardware, Link, Rail, Registry};
use allrail_schedule::Position;
use allrail_telemetry::Recorder;
use allrail_types::{Error, GroupId, Member, MemberNames, Rank, Result};
use parking_lot::{Mutex, MutexGuard, RwLock};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How long an abort waits for membership to confirm it before it fails the engine itself.
const ABORT_LIMIT: Duration = Duration::from_secs(2);

/// What the data plane tells the scheduler.
#[derive(Message)]
#[rtype(result = "()")]
pub enum PlaneEvent {
    /// The engine has something new: a queued call, or work that a rail's report has left over.
    Progressed,
    /// Callers have started or stopped driving.
    DriverChanged,
    /// The engine needs the scheduler to act.
    Engine(Event),
    /// A fault has been found, which the scheduler must report to membership.
    Fault(Error),
    /// A rail has a new link.
    Attached,
    /// This rail has accepted a link that is to be relayed onward.
    Relay(usize, Link),
}

/// The peers to which one rail has been lost.
#[derive(Clone, Default)]
pub struct RailLosses {
    /// The peers that the rail does not reach at present.
    pub peers: BTreeSet<Member>,
    /// How often the rail has been lost to any peer.
    pub count: u64,
}

/// One member's data plane. Lock the rails in order, then `running_tasks`, and the engine last.
pub struct DataPlane {
    pub(crate) rails: Rails,
    /// By rail, whether it is lossless.
    pub(crate) lossless: Vec<bool>,
    /// The name of each rail.
    pub rail_names: Vec<String>,
    /// The device of each rail.
    pub hardware: Vec<Hardware>,
    /// The members' names, for errors and logs.
    pub names: MemberNames,
    pub(crate) registries: Vec<Arc<dyn Registry>>,
    /// One outbox for each rail.
    pub(crate) outboxes: Vec<Outbox>,
    /// Whether any outbox may hold a transfer. Written under the engine's lock.
    pub(crate) dispatched: AtomicBool,
    pub(crate) engine: Mutex<Engine<Ticket>>,
    /// Shared by the threads that run tasks. Whoever holds it alone, with the rails, knows that none runs.
    pub(crate) running_tasks: RwLock<()>,
    pub(crate) workers: Workers,
    pub(crate) recorder: Arc<Recorder>,
    /// The job's round-trip time.
    pub round_trip: RoundTrip,
    scheduler: OnceLock<Recipient<PlaneEvent>>,
    /// Whether the scheduler has heard of a rail's report since its last tick.
    pub(crate) is_scheduler_told: AtomicBool,
    pub(crate) rail_actors: OnceLock<Vec<Recipient<Transfers>>>,
    /// A [`CoreSupply`].
    core_supply: AtomicU8,
    /// Whether callers drive the engine, and not the actors. Written under the engine's lock.
    callers_drive: AtomicBool,
    /// Whether a caller has driven since the scheduler last checked.
    pub(crate) borrowed: AtomicBool,
    /// When a caller must next read the rails, whether or not its call needs that.
    pub(crate) next_read_at: AtomicU64,
    /// Whether each call also gets a record for each rail.
    pub rail_spans: bool,
    /// Each rail's losses. The scheduler updates them, for reports.
    pub losses: Mutex<Vec<RailLosses>>,
    /// The timeout of calls, or zero for none.
    timeout_ns: AtomicU64,
}

impl DataPlane {
    /// Creates the data plane of member `me` of `members`. `rails` is in order of preference.
    pub fn new(
        me: Member,
        members: u32,
        rails: Vec<Box<dyn Rail>>,
        recorder: Arc<Recorder>,
        names: MemberNames,
    ) -> Self {
        let rail_names: Vec<String> = rails.iter().map(|rail| rail.name().into()).collect();
        let mut engine = Engine::new(me, members, rail_names.clone(), uptime);
        engine.names = names.clone();
        Self {
            engine: Mutex::new(engine),
            running_tasks: RwLock::new(()),
            workers: Workers::default(),
            hardware: rails.iter().map(|rail| rail.hardware()).collect(),
            outboxes: rails.iter().map(|_| Outbox::default()).collect(),
            dispatched: AtomicBool::new(false),
            rail_spans: false,
            losses: Mutex::new(vec![Default::default(); rails.len()]),
            rail_names,
            names,
            registries: rails.iter().filter_map(|rail| rail.registry()).collect(),
            lossless: rails.iter().map(|rail| rail.lossless()).collect(),
            rails: Rails::new(rails),
            recorder,
            round_trip: RoundTrip::default(),
            scheduler: OnceLock::new(),
            is_scheduler_told: AtomicBool::new(false),
            rail_actors: OnceLock::new(),
            core_supply: AtomicU8::new(CoreSupply::Even as u8),
            callers_drive: AtomicBool::new(false),
            borrowed: AtomicBool::new(false),
            next_read_at: AtomicU64::new(0),
            timeout_ns: AtomicU64::new(0),
        }
    }

    /// Sends all later [`PlaneEvent`]s to `scheduler`.
    pub fn report_to(&self, scheduler: Recipient<PlaneEvent>) {
        let _ = self.scheduler.set(scheduler);
    }

    /// Sets the actors that post the transfers, by rail.
    pub fn post_through(&self, rail_actors: Vec<Recipient<Transfers>>) {
        let _ = self.rail_actors.set(rail_actors);
    }

    /// Whether some thread holds the engine's lock at this moment.
    pub fn is_engine_locked(&self) -> bool {
        self.engine.is_locked()
    }

    /// Locks the engine. Do not lock a rail while holding this.
    pub fn engine(&self) -> MutexGuard<'_, Engine<Ticket>> {
        self.engine.lock()
    }

    /// Sets what the members agreed on, and each member's position. No call may be unfinished. Fails if
    /// `config.epoch` has ended.
    pub fn configure(&self, config: EngineConfig, positions: Vec<Position>) -> Result<()> {
        let mut engine = self.engine.lock();
        engine.check_epoch(config.epoch).map(|()| engine.configure(config, positions))
    }

    /// Fails if the job has failed, this member has closed, or `epoch` has ended.
    pub fn check_epoch(&self, epoch: u32) -> Result<()> {
        let engine = self.engine.lock();
        engine.check_open().and_then(|()| engine.check_epoch(epoch))
    }

    /// Whether `member` has left the job in good order.
    pub fn has_left(&self, member: Member) -> bool {
        self.engine.lock().has_left(member)
    }

    /// Fences the links to the members that are gone, then fails every call.
    pub fn regroup(&self, Regroup { epoch, join_epochs, error }: Regroup) {
        let is_gone = |engine: &Engine<Ticket>, peer: Option<Member>| {
            peer.is_some_and(|peer| engine.is_replaced(peer, &join_epochs))
        };
        self.fence(is_gone, |engine| {
            // SAFETY: those links are fenced.
            unsafe { engine.regroup(epoch, join_epochs.clone(), error) }
        });
    }

    /// Like [`regroup`](Self::regroup), for a fixed job, which may have failed.
    pub fn shrink(&self, regroup: Regroup) {
        self.engine.lock().prepare_to_shrink(&regroup.error);
        self.regroup(regroup);
        self.engine.lock().clear_failure();
    }

    /// Opens the channels to the new members of `epoch`. Returns false if a call of the previous epoch
    /// has not ended yet, in which case try again later.
    pub fn open_epoch(&self, epoch: u32) -> Result<bool> {
        let mut engine = self.engine.lock();
        engine.check_open()?;
        engine.check_epoch(epoch).map(|()| engine.open_epoch())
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

    /// Makes the queued message with this signal time out now, as if it had had this `timeout`.
    pub fn time_out(&self, signal: &Signal, timeout: Duration) {
        let is_it = |waiter: &Arc<dyn Waiter>| std::ptr::eq(waiter.signal(), signal);
        self.engine.lock().time_out(timeout, |ticket| ticket.waiter.as_ref().is_some_and(is_it));
    }

    /// The first cause of failure, if there has been one.
    pub fn health(&self) -> Result<()> {
        self.engine.lock().health().cloned().map_or(Ok(()), Err)
    }

    /// Whether the engine has not failed, and so can still move frames.
    pub fn can_move_frames(&self) -> bool {
        !self.engine.lock().has_failed()
    }

    /// Fails if the job has failed, or this member has closed.
    pub fn check_open(&self) -> Result<()> {
        self.engine.lock().check_open()
    }

    /// Fails the job with `error`. Waits briefly for membership to confirm that, so that the other members learn the
    /// cause.
    pub fn abort(&self, error: Error) {
        self.tell(PlaneEvent::Fault(error.clone()));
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
            self.tell(PlaneEvent::Progressed);
        }
    }

    /// How many calls have completed in each group.
    pub fn completed_calls(&self) -> Vec<(GroupId, u64)> {
        self.engine.lock().completed_calls()
    }

    /// Fences the links, except any that are kept for shrinking, then fails every call.
    pub fn fail(&self, error: Error) {
        self.fence(
            |engine, peer| engine.failure_ends_links(&error, peer),
            |engine| {
                // SAFETY: those links are fenced, and a closed channel takes no new one.
                unsafe { engine.fail(error.clone()) }
            },
        );
    }

    /// Fences the links to a member that has left, then fails the calls that need it.
    pub fn on_member_left(&self, member: Member, completed: CompletedCalls) {
        self.fence(
            |_, peer| peer == Some(member),
            |engine| {
                // SAFETY: its links are fenced, and the engine takes no new one to a leaver.
                unsafe { engine.on_member_left(member, completed) }
            },
        );
    }

    /// Closes this member's own links, once it has left the job. It goes on relaying for others.
    pub fn retire(&self) {
        let mut rails = self.rails.lock();
        let mut engine = self.engine.lock();
        for (link, rail, _) in engine.links().filter(|link| link.2.is_some()) {
            rails.get(rail).fence(link);
        }
        // SAFETY: those links are fenced, and a closed channel takes no new one.
        unsafe { engine.retire() };
    }

    /// Fails a group's calls from `sequence` on, because a peer has found that they need `leaver`.
    pub fn fail_calls_from(&self, group: GroupId, sequence: u64, leaver: Member) {
        let mut wakeups = Wakeups::default();
        let mut engine = self.engine.lock();
        engine.fail_calls_from(group, sequence, leaver);
        self.collect_finished(&mut engine, &mut wakeups);
        self.tell(PlaneEvent::Progressed);
    }

    /// Fences the links whose peers `leads_to` selects, and runs `then` under the same locks.
    fn fence(
        &self,
        leads_to: impl Fn(&Engine<Ticket>, Option<Member>) -> bool,
        then: impl FnOnce(&mut Engine<Ticket>),
    ) {
        let mut wakeups = Wakeups::default();
        let mut rails = self.rails.lock();
        let _no_tasks = self.running_tasks.write();
        let mut engine = self.engine.lock();
        for (link, rail, _) in engine.links().filter(|link| leads_to(&engine, link.2)) {
            rails.get(rail).fence(link);
        }
        then(&mut engine);
        self.collect_finished(&mut engine, &mut wakeups);
    }

    /// Records the finished calls, adds their waiters to `wakeups`, and sends events to the scheduler.
    pub(crate) fn collect_finished(&self, engine: &mut Engine<Ticket>, wakeups: &mut Wakeups) {
        self.collect_finished_with(engine, wakeups, |_, _| {});
    }

    /// Like `collect_finished`. Also gives `own` the batch index and outcome of each call with no
    /// waiter.
    #[inline]
    pub(crate) fn collect_finished_with(
        &self,
        engine: &mut Engine<Ticket>,
        wakeups: &mut Wakeups,
        mut own: impl FnMut(usize, Result<()>),
    ) {
        while let Some(finished) = engine.next_finished() {
            let ended = allrail_telemetry::nanoseconds();
            let traced_rails = if self.rail_spans { self.rail_names.len() } else { 0 };
            record_finished(&self.recorder, &finished, ended, traced_rails);
            let outcome = finished.error.map_or(Ok(()), Err);
            match finished.ticket.waiter.take() {
                Some(waiter) => wakeups.push(waiter, outcome),
                None => own(finished.ticket.batch_index, outcome),
            }
            // A direct call that follows may take its time from this, and must not seem to be earlier.
            engine.now = ended;
        }
        while let Some(event) = engine.next_event() {
            self.tell(PlaneEvent::Engine(event));
        }
    }

    /// How many cores the ranks of this host have.
    #[inline]
    pub fn core_supply(&self) -> CoreSupply {
        [CoreSupply::Crowded, CoreSupply::Even, CoreSupply::Spare]
            [usize::from(self.core_supply.load(Relaxed)).min(2)]
    }

    /// Changes [`core_supply`](Self::core_supply).
    pub fn set_core_supply(&self, core_supply: CoreSupply) {
        self.core_supply.store(core_supply as u8, Relaxed);
    }

    /// Whether callers drive the engine, and not the actors.
    #[inline]
    pub fn callers_drive(&self) -> bool {
        self.callers_drive.load(Relaxed)
    }

    /// Sets who drives, and tells the scheduler of a change. `_locked` proves that the engine is
    /// locked.
    #[inline]
    pub(crate) fn set_callers_drive(&self, callers: bool, _locked: &mut Engine<Ticket>) {
        if self.callers_drive() != callers {
            self.callers_drive.store(callers, Relaxed);
            self.tell(PlaneEvent::DriverChanged);
        }
    }

    /// Sends `event` to the scheduler.
    #[cold]
    pub fn tell(&self, event: PlaneEvent) {
        if let Some(scheduler) = self.scheduler.get() {
            scheduler.do_send(event);
        }
    }
}

fn uptime() -> Duration {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed()
}
