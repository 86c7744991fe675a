//! The scheduler actor: it drives the engine while no caller does, and deals with what it reports.

use crate::announce::Announcement;
use crate::borrow::Borrow;
use crate::diagnose::Inquiry;
use crate::dialler::{Dialler, RailActors};
use crate::keeper::Orders;
use crate::phases::Timeouts;
use crate::plane::{DataPlane, Wakeups};
use crate::rail_actor::{RailActor, Transfers, Watch};
use actix::prelude::*;
use allrail_actor::{PanicGuard, Report, Verdict};
use allrail_engine::{ChannelId, Event, LinkEvent, LinkTimeouts, Waiting};
use allrail_grpc::Peers;
use allrail_proto::{Description, LinkRequest};
use allrail_rail::{Credentials, Link};
use allrail_types::{Error, ErrorKind, GroupId, Member, Timeout};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// While callers drive, how often the scheduler checks that they still do.
const REST_TICK: Duration = Duration::from_millis(4);
/// After this many ticks with no caller, the actors go back to sleeping on the rails.
const RESTS_BEFORE_SLEEP: u32 = 25;
/// How often running calls and busy links are looked at.
pub(crate) const WATCH_TICK: Duration = Duration::from_millis(20);
/// How long a call waits before it asks its peers whether they agree with it. It asks again less and less
/// often, since the questions share a slow network with its data.
const STALL: Duration = Duration::from_secs(1);
const LAST_STALL_PAUSE: Duration = Duration::from_secs(30);

#[derive(Message)]
#[rtype(result = "Description")]
pub(crate) struct Describe(pub GroupId, pub u64);

#[derive(Message)]
#[rtype(result = "()")]
pub(crate) enum Input {
    /// The engine has something new: a queued call, or a rail's report.
    Progressed,
    /// Callers have started or stopped driving.
    DriverChanged,
    Event(Event),
    Report(Error),
    /// A higher peer asks this member to dial it.
    LinkWanted(LinkRequest, tracing::Span),
    /// A rail has a new link.
    Attached,
    /// This rail has accepted a link that is to be passed on.
    Relay(usize, Link),
}

/// What the scheduler is connected to.
pub struct Wiring {
    /// This member.
    pub me: Member,
    /// The other members.
    pub peers: Arc<Peers>,
    /// Hears of faults.
    pub membership: Recipient<Report>,
    /// Hears of the job's failure before any call does.
    pub on_failure: Box<dyn Fn(&Error) + Send>,
    /// Hears of each rail that is lost or back, and of warnings, in words. It must not block.
    pub on_event: Box<dyn Fn(String) + Send>,
    /// Pulled when this actor or a rail's goes.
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
    /// Zero in a fixed job.
    pub(crate) epoch: u32,
    /// A channel's keeper holds the other reference for as long as it runs.
    pub(crate) orders: HashMap<ChannelId, Rc<Orders>>,
    /// The announcements that are on hold.
    pub(crate) announcements: VecDeque<Announcement>,
    /// By channel and path, the timer after which a silent link's rail is said to be lost.
    pub(crate) silences: HashMap<(ChannelId, u16), SpawnHandle>,
    /// Whether any link may be silent.
    watches_links: bool,
    /// The pending tick. There is none while everything is idle.
    timer: Option<(SpawnHandle, Duration)>,
    rests: u32,
    watched_at: Instant,
    /// For each stalled call, the age at which to ask its peers again.
    stalls: HashMap<(GroupId, u64), Duration>,
}

impl Scheduler {
    /// Starts the actor of `plane` on `thread`.
    pub fn start_on(thread: &ArbiterHandle, plane: &Arc<DataPlane>, wiring: Wiring) -> Addr<Self> {
        let start = |plane| {
            Self::start_in_arbiter(thread, move |_| {
                let rail_actors =
                    Rc::new(RailActors { peers: wiring.peers.clone(), rails: Vec::new() });
                Self {
                    plane,
                    wiring,
                    rail_actors,
                    dialler: None,
                    timeouts: None,
                    credentials: None,
                    epoch: 0,
                    orders: Default::default(),
                    announcements: Default::default(),
                    silences: Default::default(),
                    watches_links: false,
                    timer: None,
                    rests: 0,
                    watched_at: Instant::now(),
                    stalls: Default::default(),
                }
            })
        };
        plane.scheduler.get_or_init(|| start(plane.clone())).clone()
    }

    pub(crate) fn rails(&self) -> &[Addr<RailActor>] {
        &self.rail_actors.rails
    }

    /// Acts on what is new in the engine. A caller that drives sees to it, and the timer does if that
    /// caller has gone.
    pub(crate) fn progress(&mut self, context: &mut Context<Self>) {
        if !self.plane.callers_drive() {
            self.dispatch(context);
        }
    }

    /// Advances the engine, and hands its transfers to the rails' actors.
    fn dispatch(&mut self, context: &mut Context<Self>) {
        let mut wakeups = Wakeups::default();
        let mut engine = self.plane.engine.lock();
        engine.now = allrail_telemetry::nanoseconds();
        engine.advance();
        let mut rails = Vec::new();
        while let Some((rail, transfer)) = engine.next_transfer() {
            self.plane.dispatched.store(true, Relaxed);
            rails.extend(self.plane.outboxes[rail].push(transfer).then_some(rail));
        }
        rails.into_iter().for_each(|rail| self.rails()[rail].do_send(Transfers));
        self.plane.settle(&mut engine, &mut wakeups);
        if engine.has_work() {
            // Not through the mailbox, which actix empties before it lets other actors run.
            let address = context.address();
            actix::spawn(async move { address.do_send(Input::Progressed) });
        }
    }

    fn keep_ticking(&mut self, context: &mut Context<Self>) {
        let period = if self.plane.callers_drive() { REST_TICK } else { WATCH_TICK };
        if self.timer.is_none_or(|(_, pending)| pending > period) {
            self.timer.inspect(|&(handle, _)| _ = context.cancel_future(handle));
            self.timer = Some((context.run_later(period, Self::tick), period));
        }
    }

    fn tick(&mut self, context: &mut Context<Self>) {
        self.timer = None;
        let mut busy = true;
        if !self.plane.callers_drive() {
            self.plane.engine.lock().acknowledge_all();
            self.dispatch(context);
            busy = self.plane.engine.lock().is_busy();
        } else if self.plane.borrowed.swap(false, Relaxed) {
            self.rests = 0;
        } else if let Some(mut borrow) = Borrow::if_free(&self.plane) {
            self.rests += 1;
            if borrow.turn() || self.rests >= RESTS_BEFORE_SLEEP {
                self.plane.hand_to(false, &mut borrow.engine);
            }
        }
        if self.watched_at.elapsed() >= WATCH_TICK {
            self.watch(context);
        }
        if busy || self.watches_links {
            self.keep_ticking(context);
        }
    }

    /// Looks into calls that have stalled or timed out, and links that may be silent.
    fn watch(&mut self, context: &mut Context<Self>) {
        let now = Instant::now();
        // A longer gap means that this process was suspended, probably along with its peers.
        let elapsed = (now - std::mem::replace(&mut self.watched_at, now)).min(10 * WATCH_TICK);
        self.plane.check_links();
        let mut wakeups = Wakeups::default();
        let mut engine = self.plane.engine.lock();
        let calls = engine.watch(elapsed, STALL, self.plane.timeout());
        // This member's own delays must not count against a link.
        let heeded = elapsed.min(3 * WATCH_TICK);
        self.watches_links =
            self.link_timeouts().is_some_and(|timeouts| engine.watch_links(heeded, timeouts));
        self.plane.settle(&mut engine, &mut wakeups);
        drop((engine, wakeups));
        self.progress(context);
        self.stalls.retain(|&key, _| calls.iter().any(|call| (call.group, call.sequence) == key));
        for call in calls {
            let Waiting { group, sequence, age, .. } = call;
            let inquiry = self.inquiry(group, sequence);
            let due = self.stalls.entry((group, sequence)).or_insert(STALL);
            if let Some(timeout) = call.overdue.filter(|_| *due != Duration::MAX) {
                *due = Duration::MAX;
                self.report_from(
                    async move { Some(inquiry.timed_out(&call, timeout).await) },
                    context,
                );
            } else if age >= self.plane.round_trip.stretch(*due) {
                *due = age + (age / 2).clamp(STALL, LAST_STALL_PAUSE);
                self.report_from(async move { inquiry.stalled(&call).await }, context);
            }
        }
    }

    pub(crate) fn link_timeouts(&self) -> Option<LinkTimeouts> {
        let Timeouts { link, heartbeat } = self.timeouts?;
        // Longer than the heartbeat timeout, so that a stopped peer is reported as that.
        let no_path = heartbeat.at(self.plane.round_trip.get()) * 5 / 4;
        // A link may have been too unlucky to measure a queue that the heartbeats have found.
        let least = if link.is_explicit {
            Duration::ZERO
        } else {
            self.plane.round_trip.stretch(Duration::ZERO)
        };
        Some(LinkTimeouts { silence: Timeout { time: link.time.max(least), ..link }, no_path })
    }

    fn inquiry(&self, group: GroupId, sequence: u64) -> Inquiry {
        Inquiry {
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

    fn report_from(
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

    fn on_event(&mut self, event: Event, context: &mut Context<Self>) {
        match event {
            Event::Link(LinkEvent::NeedLink(channel)) => self.keep(channel, 0, context),
            Event::Link(LinkEvent::LinkUp(channel, way)) => self.on_up(channel, way, context),
            Event::Link(LinkEvent::LinkSilent(channel, way)) => {
                self.on_silent(channel, way, context)
            }
            Event::Link(LinkEvent::LinkDown { channel, way, in_use, has_carried_data, cause }) => {
                self.on_down(channel, way, in_use, has_carried_data, &cause, context)
            }
            Event::Link(LinkEvent::Fence(link, reason)) => self.on_fence(link, reason, context),
            Event::Link(LinkEvent::NoPath(channel)) => self.on_no_path(channel),
            Event::Disagreement { group, sequence, peer } => {
                let inquiry = self.inquiry(group, sequence);
                self.report_from(async move { Some(inquiry.disagreed(peer).await) }, context);
            }
            Event::Warning(text) => (self.wiring.on_event)(text),
            Event::Fault(error) => self.report(error),
        }
    }
}

impl Actor for Scheduler {
    type Context = Context<Self>;
}

impl Handler<Input> for Scheduler {
    type Result = ();

    fn handle(&mut self, input: Input, context: &mut Context<Self>) {
        match input {
            Input::Progressed => self.progress(context),
            Input::Attached => {
                self.progress(context);
                self.rails().iter().for_each(|rail| rail.do_send(Watch));
            }
            Input::Relay(rail, link) => self.on_relay(rail, link),
            Input::DriverChanged => {
                self.rests = 0;
                if !self.plane.callers_drive() {
                    self.dispatch(context);
                }
                self.rails().iter().for_each(|rail| rail.do_send(Watch));
            }
            Input::Event(event) => self.on_event(event, context),
            Input::Report(error) => self.report(error),
            Input::LinkWanted(request, span) => {
                span.in_scope(|| self.on_request(&request, context))
            }
        }
        self.watches_links = true;
        self.keep_ticking(context);
    }
}

impl Handler<Verdict> for Scheduler {
    type Result = ();

    fn handle(&mut self, verdict: Verdict, context: &mut Context<Self>) {
        match verdict {
            Verdict::Failed(error) => {
                (self.wiring.on_failure)(&error);
                if error.kind() == ErrorKind::RankLost {
                    self.plane.take_in_arrived_data();
                }
                self.plane.fail(error);
                self.orders.values().for_each(|orders| orders.changed.notify_one());
            }
            Verdict::Left(member, tally) => {
                self.plane.departed(member, tally);
                self.forget_closed();
            }
            Verdict::Regrouped(regroup) => {
                self.epoch = regroup.epoch;
                self.plane.regroup(regroup);
                self.forget_closed();
                // Frames of the ended calls must leave, though their callers drive no more.
                self.plane.hand_to(false, &mut self.plane.engine.lock());
            }
        }
        self.dispatch(context);
    }
}

impl Handler<Describe> for Scheduler {
    type Result = MessageResult<Describe>;

    fn handle(
        &mut self,
        Describe(group, sequence): Describe,
        _: &mut Context<Self>,
    ) -> Self::Result {
        MessageResult(self.plane.describe(group, sequence))
    }
}
