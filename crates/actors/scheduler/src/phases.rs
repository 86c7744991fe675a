//! The scheduler's part in start-up and in closing.

use crate::scheduler::{Scheduler, Timeouts, WATCH_TICK};
use actix::prelude::*;
use allrail_dialler::Dialler;
use allrail_engine::{GroupIndex, LinkState};
use allrail_plane::{CoreSupply, PlaneEvent, Worker};
use allrail_rail::{Credentials, DialError};
use allrail_rail_actor::{RailActor, RailActors};
use allrail_topology::{Candidate, Topology};
use allrail_types::{Backoff, Error, ErrorKind, Result, Timeout};
use futures_util::StreamExt;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tracing::{Instrument, Span};

const PROBES_AT_ONCE: usize = 64;
/// A busy listener may drop a connection before it has accepted it.
const PROBE_ATTEMPTS: u32 = 3;
/// How long start-up waits for a peer's further links once it has one.
const SETTLE_LIMIT: Duration = Duration::from_secs(1);
/// How long closing waits for data in flight, if calls have no timeout.
const LONGEST_DRAIN: Duration = Duration::from_secs(3600);

/// Starts the workers and the rail actors, which then accept the links that peers open. In a later epoch it only
/// updates the members' incarnations. It is queued behind that epoch's regroup, so a new member's link
/// never joins the channel of the seat's previous member.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Listen {
    /// How many cores the ranks of this host have.
    pub core_supply: CoreSupply,
    /// The credentials for the rails' handshakes.
    pub credentials: Credentials,
    /// The thread of each rail's actor. If this is empty, they share the scheduler's thread.
    pub threads: Vec<ArbiterHandle>,
    /// The thread of each worker.
    pub workers: Vec<ArbiterHandle>,
}

/// Checks for each candidate that the right peer answers at its endpoint within this time.
#[derive(Message)]
#[rtype(result = "Vec<Result<(), DialError>>")]
pub struct Probe(pub Vec<Candidate>, pub Duration, pub Span);

/// Sets the paths to the peers, and the timeouts.
#[derive(Message)]
#[rtype(result = "()")]
pub struct SetPaths(pub Arc<Topology>, pub Timeouts);

/// Opens the links that a group's default schedules need. Returns the number of links, by rail.
#[derive(Message)]
#[rtype(result = "Result<BTreeMap<String, u32>>")]
pub struct Connect {
    /// The group.
    pub group: GroupIndex,
    /// The group's epoch. The wait fails if that ends.
    pub epoch: u32,
    /// How long to wait.
    pub timeout: Duration,
    /// The span of the message's sender.
    pub span: Span,
}

/// Refuses new calls. Then waits this long for the unfinished ones, and for all sent data to be
/// acknowledged. A default timeout does not count the time in which data is in flight.
#[derive(Message)]
#[rtype(result = "Result<()>")]
pub struct Drain(pub Timeout);

impl Handler<Listen> for Scheduler {
    type Result = ();

    fn handle(
        &mut self,
        Listen { core_supply, credentials, threads, workers }: Listen,
        _: &mut Context<Self>,
    ) {
        self.plane.set_core_supply(core_supply);
        if let Some(known) = &self.credentials {
            let pairs = known.incarnations.iter().zip(credentials.incarnations);
            return pairs.for_each(|(known, new)| known.store(new.into_inner(), Relaxed));
        }
        let credentials = self.credentials.insert(Arc::new(credentials)).clone();
        let start = |index| {
            let panic_guard = self.wiring.panic_guard.for_actor("rail");
            let actor = RailActor::new(self.plane.clone(), index, credentials.clone(), panic_guard);
            let thread = threads.get(index).cloned().unwrap_or_else(Arbiter::current);
            RailActor::start_in_arbiter(&thread, |_| actor)
        };
        let rails = Vec::from_iter((0..self.plane.rail_names.len()).map(start));
        self.plane.post_through(rails.iter().map(|rail| rail.clone().recipient()).collect());
        for thread in &workers {
            Worker::start_on(
                thread,
                self.plane.clone(),
                self.wiring.panic_guard.for_actor("worker"),
            );
        }
        self.rail_actors = Rc::new(RailActors { peers: self.wiring.peers.clone(), rails });
    }
}

impl Handler<Probe> for Scheduler {
    type Result = ResponseFuture<Vec<Result<(), DialError>>>;

    fn handle(
        &mut self,
        Probe(candidates, limit, span): Probe,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let rail_actors = self.rail_actors.clone();
        let probe = move |Candidate { cable, peer, endpoint }| {
            let rail_actors = rail_actors.clone();
            async move {
                let mut first = None;
                let attempts = async {
                    for _ in 0..PROBE_ATTEMPTS {
                        match rail_actors
                            .probe(cable.rail as usize, peer, &endpoint, Duration::MAX)
                            .await
                        {
                            outcome @ (Ok(()) | Err(DialError::Refused(_))) => {
                                return Some(outcome);
                            }
                            Err(problem) => _ = first.get_or_insert(problem),
                        }
                    }
                    None
                };
                let outcome =
                    rail_actors.peers.round_trip().within(limit, attempts).await.flatten();
                let silence = || DialError::Failed("it does not answer".into());
                outcome.unwrap_or_else(|| Err(first.unwrap_or_else(silence)))
            }
        };
        let outcomes = futures_util::stream::iter(candidates).map(probe).buffered(PROBES_AT_ONCE);
        Box::pin(outcomes.collect().instrument(span))
    }
}

impl Handler<SetPaths> for Scheduler {
    type Result = ();

    fn handle(&mut self, SetPaths(topology, timeouts): SetPaths, _: &mut Context<Self>) {
        self.timeouts = Some(timeouts);
        if let Some(dialler) = &self.dialler {
            dialler.set_topology(topology);
            return self.histories.values().for_each(|history| history.changed.notify_one());
        }
        let me = self.wiring.me;
        let plane = self.plane.clone();
        let rail_actors = self.rail_actors.clone();
        self.dialler = Some(Rc::new(Dialler::new(me, plane, rail_actors, topology)));
    }
}

impl Handler<Connect> for Scheduler {
    type Result = ResponseFuture<Result<BTreeMap<String, u32>>>;

    fn handle(
        &mut self,
        Connect { group, epoch, timeout, span }: Connect,
        context: &mut Context<Self>,
    ) -> Self::Result {
        let plane = self.plane.clone();
        let me = self.wiring.me;
        if let Err(error) = plane.check_epoch(epoch) {
            return Box::pin(async { Err(error) });
        }
        let dialler = self.dialler.clone().expect("the paths are set first");
        let mut wanted = plane.engine().default_peers(group);
        wanted.retain(|&peer| peer > me);
        wanted.sort_unstable();
        wanted.dedup();
        wanted.iter().for_each(|&peer| plane.engine().want_link(peer));
        plane.tell(PlaneEvent::Progressed);
        span.in_scope(|| wanted.iter().for_each(|&peer| self.keep_linked(peer, 0, context)));
        let histories: Vec<_> =
            wanted.into_iter().map(|peer| (peer, Rc::downgrade(&self.histories[&peer]))).collect();
        Box::pin(async move {
            let mut counts = BTreeMap::new();
            let mut waited = Duration::ZERO;
            for (peer, history) in histories {
                let links = loop {
                    plane.health()?;
                    plane.check_epoch(epoch)?;
                    let mut links = plane.links_of(peer).unwrap_or_default();
                    links.retain(|&(_, state)| state == LinkState::Working);
                    let is_late = waited >= plane.round_trip.stretch(SETTLE_LIMIT);
                    if !links.is_empty() && (history.strong_count() <= 1 || is_late) {
                        break links;
                    }
                    if waited >= timeout {
                        let message = format!(
                            "start-up timed out after {timeout:?}: {} has no path to {}: {} (ALLRAIL_STARTUP_TIMEOUT)",
                            plane.names.one(me),
                            plane.names.one(peer),
                            dialler.problem(peer)
                        );
                        return Err(Error::blaming(ErrorKind::Timeout, &[peer], message));
                    }
                    // Count only the requested pauses, so that a suspended job does not time out on
                    // resuming.
                    let pause = (waited / 8).clamp(Duration::from_millis(1), WATCH_TICK);
                    tokio::time::sleep(pause).await;
                    waited += pause;
                };
                for (info, _) in links {
                    let name =
                        if info.relay.is_some() { "relays" } else { &plane.rail_names[info.rail] };
                    *counts.entry(name.to_owned()).or_default() += 1;
                }
            }
            Ok(counts)
        })
    }
}

impl Handler<Drain> for Scheduler {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, Drain(limit): Drain, _: &mut Context<Self>) -> Self::Result {
        let plane = self.plane.clone();
        let me = self.wiring.me;
        Box::pin(async move {
            // Each iteration asks the peers for an acknowledgement.
            let mut backoff =
                Backoff::new(Duration::from_millis(1), WATCH_TICK + plane.round_trip.get() / 2);
            let mut activity = plane.activity();
            let mut waited = Duration::ZERO;
            let mut idle = Duration::ZERO;
            loop {
                if !plane.can_move_frames() {
                    // Nothing mends the links that were kept for shrinking, so nothing may wait on them.
                    plane.fail(Error::closed());
                }
                plane.hand_to_actors();
                let (owing, busy) = {
                    let mut engine = plane.engine();
                    (engine.drain(), engine.is_busy() || engine.awaits_failure())
                };
                if owing.is_empty() && !busy {
                    return Ok(());
                }
                // The heartbeat timeout deals with a peer that never acknowledges.
                let has_moved = std::mem::replace(&mut activity, plane.activity()) != activity;
                if (has_moved || !owing.is_empty())
                    && !limit.is_explicit
                    && waited < plane.timeout().unwrap_or(LONGEST_DRAIN)
                {
                    idle = Duration::ZERO;
                }
                if idle >= limit.at(plane.round_trip.get()) {
                    let what = if busy {
                        "a call was still unfinished".into()
                    } else {
                        format!("{} had not received all that it sent", plane.names.many(&owing))
                    };
                    let message = format!(
                        "{} closed its communicator, and after {:?} {what} (ALLRAIL_CLOSE_TIMEOUT)",
                        plane.names.one(me),
                        limit.time
                    );
                    return Err(Error::blaming(ErrorKind::Aborted, &[me], message));
                }
                plane.tell(PlaneEvent::Progressed);
                let pause = backoff.pause();
                tokio::time::sleep(pause).await;
                waited += pause;
                idle += pause;
            }
        })
    }
}
