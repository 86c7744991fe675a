//! The scheduler's state, and the timer with which it watches calls and links.

use crate::diagnose::Diagnosis;
use actix::prelude::*;
use allrail_actor::{PanicGuard, Report};
use allrail_dialler::{Dialler, LinkHistory};
use allrail_engine::{ChannelId, LinkTimeouts, StalledCall};
use allrail_grpc::Peers;
use allrail_plane::{DataPlane, PlaneEvent};
use allrail_rail::Credentials;
use allrail_rail_actor::{RailActor, RailActors};
use allrail_types::{Error, GroupId, Member, Timeout};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// While callers drive, how often the scheduler checks that they still do.
const CALLER_TICK: Duration = Duration::from_millis(4);
/// After this many ticks with no caller, the actors go back to sleeping on the rails.
const IDLE_TICKS_BEFORE_SLEEP: u32 = 25;
/// How often running calls and busy links are checked.
pub(crate) const WATCH_TICK: Duration = Duration::from_millis(20);
/// How long a call waits before it compares its description with its peers'. It asks again less and
/// less often, since the questions may share a slow network with its data.
const STALL: Duration = Duration::from_secs(1);
const LONGEST_STALL_PAUSE: Duration = Duration::from_secs(30);

/// How long a link or a peer may be silent.
#[derive(Clone, Copy)]
pub struct Timeouts {
    /// `ALLRAIL_LINK_TIMEOUT`.
    pub link: Timeout,
    /// `ALLRAIL_HEARTBEAT_TIMEOUT`.
    pub heartbeat: Timeout,
}

/// A log line about a lost or recovered rail, which is held back for a moment.
pub(crate) struct Announcement {
    pub channel: ChannelId,
    pub line: String,
    /// The rail, if it is lost.
    pub lost: Option<usize>,
    /// Whether the cause could be that the peer has left.
    pub may_have_left: bool,
    pub since: Instant,
}

/// What the scheduler is connected to.
pub struct Wiring {
    /// This member.
    pub me: Member,
    /// The other members.
    pub peers: Arc<Peers>,
    /// Receives the reports of faults.
    pub membership: Recipient<Report>,
    /// Called when the job fails, before any call does.
    pub on_failure: Box<dyn Fn(&Error) + Send>,
    /// Called with the text of each warning, and of each lost or recovered rail. It must not block.
    pub on_event: Box<dyn Fn(String) + Send>,
    /// Fails the communicator if the scheduler or a rail actor is dropped.
    pub panic_guard: PanicGuard,
}

/// The scheduler actor.
pub struct Scheduler {
    pub(crate) plane: Arc<DataPlane>,
    pub(crate) wiring: Wiring,
    pub(crate) rail_actors: Rc<RailActors>,
    pub(crate) dialler: Option<Rc<Dialler>>,
    pub(crate) timeouts: Option<Timeouts>,
    pub(crate) credentials: Option<Arc<Credentials>>,
    /// The present epoch. Zero in a fixed job that has not shrunk.
    pub(crate) epoch: u32,
    /// A channel's dialling task holds a second reference to its history for as long as it runs.
    pub(crate) histories: HashMap<ChannelId, Rc<LinkHistory>>,
    /// The announcements that are on hold.
    pub(crate) announcements: VecDeque<Announcement>,
    /// By channel and path, the timer after which a silent link's rail is announced as lost.
    pub(crate) silence_timers: HashMap<(ChannelId, u16), SpawnHandle>,
    /// After a failure, the timer that closes the remaining links if they still hold up a call.
    pub(crate) release_timer: Option<SpawnHandle>,
    /// Whether any link may be silent.
    pub(crate) watches_links: bool,
    /// The pending tick and its period. There is none while everything is idle.
    timer: Option<(SpawnHandle, Duration)>,
    /// How many ticks in a row have found that the callers have stopped driving.
    pub(crate) idle_ticks: u32,
    watched_at: Instant,
    /// For each stalled call, the age at which to ask its peers again.
    stalls: HashMap<(GroupId, u64), Duration>,
}

impl Scheduler {
    /// Starts the actor of `plane` on `thread`.
    pub fn start_on(thread: &ArbiterHandle, plane: &Arc<DataPlane>, wiring: Wiring) -> Addr<Self> {
        let own_plane = plane.clone();
        let address = Self::start_in_arbiter(thread, move |_| Self {
            plane: own_plane,
            rail_actors: Rc::new(RailActors { peers: wiring.peers.clone(), rails: Vec::new() }),
            wiring,
            dialler: None,
            timeouts: None,
            credentials: None,
            epoch: 0,
            histories: HashMap::new(),
            announcements: VecDeque::new(),
            silence_timers: HashMap::new(),
            release_timer: None,
            watches_links: false,
            timer: None,
            idle_ticks: 0,
            watched_at: Instant::now(),
            stalls: HashMap::new(),
        });
        plane.report_to(address.clone().recipient());
        address
    }

    pub(crate) fn rails(&self) -> &[Addr<RailActor>] {
        &self.rail_actors.rails
    }

    /// Dispatches the engine's work, unless callers drive. Then a caller does it, or else the next
    /// tick.
    pub(crate) fn progress(&mut self, context: &mut Context<Self>) {
        if !self.plane.callers_drive() {
            self.dispatch(context);
        }
    }

    /// Advances the engine, and hands its transfers to the rails' actors.
    pub(crate) fn dispatch(&mut self, context: &mut Context<Self>) {
        if self.plane.dispatch() {
            // Send from a task, since actix empties the mailbox before it lets other actors run.
            let address = context.address();
            actix::spawn(async move { address.do_send(PlaneEvent::Progressed) });
        }
    }

    pub(crate) fn keep_ticking(&mut self, context: &mut Context<Self>) {
        let period = if self.plane.callers_drive() { CALLER_TICK } else { WATCH_TICK };
        if self.timer.is_none_or(|(_, pending)| pending > period) {
            self.timer.inspect(|&(handle, _)| _ = context.cancel_future(handle));
            self.timer = Some((context.run_later(period, Self::tick), period));
        }
    }

    fn tick(&mut self, context: &mut Context<Self>) {
        self.timer = None;
        self.plane.announce_next_report();
        let mut busy = true;
        if !self.plane.callers_drive() {
            self.plane.engine().acknowledge_all();
            self.dispatch(context);
            busy = self.plane.engine().is_busy();
        } else if self.plane.was_borrowed() {
            self.idle_ticks = 0;
        } else if self.plane.poll_for_callers(self.idle_ticks + 1 >= IDLE_TICKS_BEFORE_SLEEP) {
            self.idle_ticks += 1;
        }
        if self.watched_at.elapsed() >= WATCH_TICK {
            self.watch(context);
        }
        if busy || self.watches_links {
            self.keep_ticking(context);
        }
    }

    /// Checks for calls that have stalled or timed out, and for links that are silent.
    fn watch(&mut self, context: &mut Context<Self>) {
        let now = Instant::now();
        // A longer gap means that this process was suspended, probably along with its peers.
        let elapsed = (now - std::mem::replace(&mut self.watched_at, now)).min(10 * WATCH_TICK);
        // This member's own delays must not count against a link.
        let link_elapsed = elapsed.min(3 * WATCH_TICK);
        let timeouts = self.link_timeouts();
        let calls = self.plane.watch(|engine| {
            let calls = engine.watch(elapsed, STALL, self.plane.timeout());
            self.watches_links =
                timeouts.is_some_and(|timeouts| engine.watch_links(link_elapsed, timeouts));
            calls
        });
        self.progress(context);
        self.stalls.retain(|&key, _| calls.iter().any(|call| (call.group, call.sequence) == key));
        for call in calls {
            let StalledCall { group, sequence, age, .. } = call;
            let diagnosis = self.diagnosis(group, sequence);
            let due = self.stalls.entry((group, sequence)).or_insert(STALL);
            if let Some(timeout) = call.overdue.filter(|_| *due != Duration::MAX) {
                *due = Duration::MAX;
                self.report_from(
                    async move { Some(diagnosis.timed_out(&call, timeout).await) },
                    context,
                );
            } else if age >= self.plane.round_trip.stretch(*due) {
                *due = age + (age / 2).clamp(STALL, LONGEST_STALL_PAUSE);
                self.report_from(async move { diagnosis.stalled(&call).await }, context);
            }
        }
    }

    pub(crate) fn link_timeouts(&self) -> Option<LinkTimeouts> {
        let Timeouts { link, heartbeat } = self.timeouts?;
        // Longer than the heartbeat timeout, so that a stopped peer is reported as that.
        let no_path = heartbeat.at(self.plane.round_trip.get()) * 5 / 4;
        // The heartbeats may have measured a queueing delay that a link's own measurements missed.
        let least = if link.is_explicit {
            Duration::ZERO
        } else {
            self.plane.round_trip.stretch(Duration::ZERO)
        };
        Some(LinkTimeouts { silence: Timeout { time: link.time.max(least), ..link }, no_path })
    }

    pub(crate) fn diagnosis(&self, group: GroupId, sequence: u64) -> Diagnosis {
        Diagnosis {
            me: self.wiring.me,
            plane: self.plane.clone(),
            peers: self.wiring.peers.clone(),
            group,
            sequence,
        }
    }

    pub(crate) fn report(&self, error: Error) {
        self.wiring.membership.do_send(Report::new(error, self.epoch));
    }

    /// Runs `finding` in the background, and reports the error that it returns, if any.
    pub(crate) fn report_from(
        &self,
        finding: impl Future<Output = Option<Error>> + 'static,
        context: &mut Context<Self>,
    ) {
        let membership = self.wiring.membership.clone();
        let epoch = self.epoch;
        let report = async move {
            finding
                .await
                .into_iter()
                .for_each(|error| membership.do_send(Report::new(error, epoch)))
        };
        context.spawn(report.into_actor(self));
    }
}

impl Actor for Scheduler {
    type Context = Context<Self>;
}
