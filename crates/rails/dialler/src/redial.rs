//! Keeps a link open on every path that a channel should use.
//!
//! The lower-numbered member of a pair always dials, so the two never dial each other at once. The
//! higher-numbered one asks it to. A silent link counts as missing here, so a new one is dialled while
//! it stays open.

use crate::dialler::{Dialler, RELAY_LIMIT};
use crate::flaps::Flaps;
use allrail_engine::{ChannelId, LinkInfo, LinkState};
use allrail_grpc::{describe, is_gone};
use allrail_proto::membership_client::MembershipClient;
use allrail_proto::scheduler_client::SchedulerClient;
use allrail_proto::{Empty, LinkRequest};
use allrail_rail::DialError;
use allrail_topology::{Kind, LAST_TIER, Path};
use allrail_types::{Backoff, Member, Result};
use allrail_wire::Label;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

/// The pause between attempts doubles from `FIRST_PAUSE` to `LONGEST_PAUSE`, or to
/// `LONGEST_LINKED_PAUSE` while the peer has another working link.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_LINKED_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause for a path that flaps, while the peer has another link. Trying such a path can
/// hold up a call.
const LONGEST_FLAP_PAUSE: Duration = Duration::from_secs(30);
/// An attempt's time limit doubles from the first value to the longest, so that it fits any network.
const FIRST_LIMIT: Duration = Duration::from_millis(2500);
const LONGEST_LIMIT: Duration = Duration::from_secs(60);
/// How long one tier is tried before the next is too: at first, and after a link has been lost.
const HEAD_START: Duration = Duration::from_millis(250);
const FAILOVER_HEAD_START: Duration = Duration::from_millis(30);
/// The pause between requests for a link doubles from the first value to the longest.
const FIRST_REQUEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_REQUEST_PAUSE: Duration = Duration::from_secs(2);
const PING_LIMIT: Duration = Duration::from_millis(250);
/// How long a member with no link to a peer waits for a file descriptor to be freed.
const EXHAUSTION_LIMIT: Duration = Duration::from_secs(10);

/// What the scheduler has seen of one channel's links. The channel's dialling task reads it.
#[derive(Default)]
pub struct LinkHistory {
    /// The highest generation of the links that were lost or fell silent.
    pub lost: Cell<u64>,
    /// Notified when the channel's links or the topology change.
    pub changed: Notify,
    /// The paths whose links keep breaking.
    pub flaps: RefCell<Flaps>,
    /// Stops the dialling task.
    pub task: Cell<Option<tokio::task::AbortHandle>>,
}

/// The attempts on one path since it last had a working link.
#[derive(Clone, Default)]
struct DialState {
    attempts: u32,
    running: bool,
    given_up: bool,
    failed: bool,
    /// When the first attempt began, and when the latest ended.
    began: Option<Instant>,
    ended: Option<Instant>,
}

impl DialState {
    fn due(&self, longest_pause: Duration) -> Option<Instant> {
        let pause = FIRST_PAUSE.saturating_mul(1 << self.attempts.min(16)).min(longest_pause);
        self.ended.map(|ended| ended + pause)
    }
}

/// One attempt that is to be made.
struct Attempt {
    path: Path,
    label: Label,
    limit: Duration,
}

/// What to do next for a channel.
#[derive(Default)]
struct NextActions {
    attempts: Vec<Attempt>,
    /// When to plan again, if nothing happens before.
    wake: Option<Instant>,
    /// Whether every path that the channel should use has a working link.
    is_settled: bool,
}

impl NextActions {
    /// Returns whether `time` has come. If not, schedules a wake-up for then.
    fn has_come(&mut self, time: Instant, now: Instant) -> bool {
        if time > now {
            self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= now
    }
}

/// The state of the lower-numbered member's dialling for one channel.
struct ChannelDialler<'a> {
    dialler: &'a Dialler,
    history: &'a LinkHistory,
    peer: Member,
    pinned: Option<usize>,
    /// The attempts, by tier and then by path.
    tiers: Vec<Vec<DialState>>,
}

fn path_id(tier: u8, index: usize) -> u16 {
    u16::from(tier) << 12 | index as u16
}

fn is_working(links: &[(LinkInfo, LinkState)]) -> bool {
    links.iter().any(|(_, state)| *state == LinkState::Working)
}

impl ChannelDialler<'_> {
    fn paths(&self, tier: u8, attempt: u32) -> Vec<Path> {
        let topology = self.dialler.topology();
        match self.pinned {
            Some(rail) if tier == 0 => Vec::from_iter(topology.pinned(self.peer, rail)),
            Some(_) => Vec::new(),
            None => topology.paths(self.peer, tier, attempt.into()),
        }
    }

    /// Adapts the relayed tiers to a new epoch's topology, in which only they can differ. Running
    /// attempts go on, since the peer may count on their links.
    fn recount_relays(&mut self) {
        for tier in Kind::Tcp as usize + 1..self.tiers.len() {
            let count = self.paths(tier as u8, 0).len();
            let states = &mut self.tiers[tier];
            states.resize(count.max(states.len()), DialState::default());
            (0..).zip(states).for_each(|(index, state)| state.given_up = index >= count);
        }
    }

    /// Plans attempts on every tier down to the best that works. If none works, a tier is tried once
    /// all better ones have had their head start.
    fn plan(&mut self, links: &[(LinkInfo, LinkState)]) -> NextActions {
        let working = links.iter().filter(|(_, state)| *state == LinkState::Working);
        let best = working.map(|(info, _)| info.tier).min();
        let mut plan = NextActions { is_settled: best.is_some(), ..NextActions::default() };
        for tier in 0..=best.unwrap_or(LAST_TIER) {
            if self.tiers.len() == usize::from(tier) {
                self.tiers.push(vec![DialState::default(); self.paths(tier, 0).len()]);
            }
            let mut is_late = true;
            for index in 0..self.tiers[usize::from(tier)].len() {
                is_late &= self.plan_path(tier, index, links, &mut plan);
            }
            if best.is_none() && !is_late {
                break;
            }
        }
        plan
    }

    /// Plans an attempt on one path, if due. Returns whether worse paths may now be tried as well.
    fn plan_path(
        &mut self,
        tier: u8,
        index: usize,
        links: &[(LinkInfo, LinkState)],
        plan: &mut NextActions,
    ) -> bool {
        let path = path_id(tier, index);
        let now = Instant::now();
        let has = |wanted| links.iter().any(|&(info, state)| (info.path, state) == (path, wanted));
        let state = &mut self.tiers[usize::from(tier)][index];
        if state.given_up {
            return true;
        }
        if has(LinkState::Working) {
            *state = DialState { running: state.running, ..DialState::default() };
            return false;
        }
        plan.is_settled = false;
        if !state.running && !has(LinkState::Opening) {
            let (pause, flap_pause) = match is_working(links) {
                true => (LONGEST_LINKED_PAUSE, LONGEST_FLAP_PAUSE),
                false => (LONGEST_PAUSE, LONGEST_PAUSE),
            };
            let due = state.due(pause).max(self.history.flaps.borrow().due(path, flap_pause));
            if due.is_none_or(|due| plan.has_come(due, now)) {
                plan.attempts.extend(self.begin_attempt(tier, index));
            }
        }
        // Shared memory either works or is refused, however long a busy peer takes, so wait for it.
        // Also wait for a direct link that has passed its handshake, unless it falls silent.
        if tier == Kind::Shm as u8 || (tier <= Kind::Tcp as u8 && has(LinkState::Opening)) {
            return false;
        }
        let head_start = if self.history.lost.get() > 0 { FAILOVER_HEAD_START } else { HEAD_START };
        let head_start = self.dialler.plane.round_trip.stretch(head_start);
        let state = &self.tiers[usize::from(tier)][index];
        state.failed || state.began.is_some_and(|began| plan.has_come(began + head_start, now))
    }

    fn begin_attempt(&mut self, tier: u8, index: usize) -> Option<Attempt> {
        let states = &self.tiers[usize::from(tier)];
        let path = self.paths(tier, states[index].attempts).into_iter().nth(index);
        let mut label = Label::default();
        label.path = path_id(tier, index);
        label.tier = tier;
        label.lane = index as u16;
        label.flags |= if states.len() > 1 { Label::STRIPED } else { 0 };
        label.flags |= if self.pinned.is_some() { Label::PINNED } else { 0 };
        let state = &mut self.tiers[usize::from(tier)][index];
        let limit = match &path {
            _ if tier == Kind::Shm as u8 && self.pinned.is_none() => LONGEST_LIMIT,
            Some(path) if !path.route.is_empty() => RELAY_LIMIT,
            _ => LONGEST_LIMIT.min(FIRST_LIMIT * (1 << state.attempts.min(8))),
        };
        state.attempts = state.attempts.saturating_add(1);
        state.running = path.is_some();
        state.given_up = path.is_none();
        state.began.get_or_insert_with(Instant::now);
        Some(Attempt { path: path?, label, limit })
    }
}

impl Dialler {
    /// The dialling task of `channel`. It ends when the channel has all the links it can have, or
    /// closes.
    #[tracing::instrument(name = "allrail.link.open", skip(self, history))]
    pub async fn keep_linked(&self, channel: ChannelId, history: &LinkHistory) -> Result<()> {
        let (peer, pinned) = self.plane.engine().peer_and_rail(channel);
        if peer < self.me {
            self.request_link(channel, peer, pinned, history).await?;
        } else {
            let channel_dialler =
                ChannelDialler { dialler: self, history, peer, pinned, tiers: Vec::new() };
            self.dial_all(channel, channel_dialler).await?;
        }
        self.forget(channel);
        Ok(())
    }

    async fn dial_all(
        &self,
        channel: ChannelId,
        mut channel_dialler: ChannelDialler<'_>,
    ) -> Result<()> {
        let peer = channel_dialler.peer;
        let mut topology = self.topology();
        let mut running = FuturesUnordered::new();
        let mut exhausted_at = None;
        while let Some(links) = self.plane.links_of(channel) {
            if !Arc::ptr_eq(&std::mem::replace(&mut topology, self.topology()), &topology) {
                channel_dialler.recount_relays();
            }
            let NextActions { attempts, wake, is_settled } = channel_dialler.plan(&links);
            if is_settled {
                break;
            }
            running.extend(attempts.into_iter().map(|Attempt { path, label, limit }| async move {
                (label, self.open(channel, path, label, limit).await)
            }));
            let (label, outcome) = tokio::select! {
                Some(attempt) = running.next() => attempt,
                () = channel_dialler.history.changed.notified() => continue,
                () = sleep_until(wake.unwrap_or_else(|| Instant::now() + LONGEST_LIMIT)) => continue,
            };
            let state =
                &mut channel_dialler.tiers[usize::from(label.tier)][usize::from(label.lane)];
            state.running = false;
            state.ended = Some(Instant::now());
            let Err(problem) = outcome else { continue };
            state.failed = true;
            let is_exhausted = matches!(problem, DialError::Exhausted(_)) && !is_working(&links);
            exhausted_at = is_exhausted.then(|| exhausted_at.unwrap_or_else(Instant::now));
            match &problem {
                DialError::Refused(why) => {
                    state.given_up =
                        label.tier == Kind::Shm as u8 && channel_dialler.pinned.is_none();
                    if !is_working(&links) && self.is_gone(peer).await {
                        return Err(self.plane.names.seen_lost(peer, why, self.me));
                    }
                }
                DialError::Exhausted(why)
                    if exhausted_at.is_some_and(|since| since.elapsed() >= EXHAUSTION_LIMIT) =>
                {
                    return Err(self.exhausted(peer, why));
                }
                _ => {}
            }
            if label.tier <= Kind::Tcp as u8 || !self.problems.borrow().contains_key(&channel) {
                self.problems.borrow_mut().insert(channel, problem);
            }
        }
        Ok(())
    }

    /// Whether the peer's process has ended. Only its gRPC port can show that, since a firewall may
    /// refuse a rail's connections too.
    async fn is_gone(&self, peer: Member) -> bool {
        let peers = &self.rail_actors.peers;
        let ping = async { MembershipClient::new(peers.connection(peer)?).ping(Empty {}).await };
        matches!(peers.round_trip().within(PING_LIMIT, ping).await, Some(Err(status)) if is_gone(&status))
    }

    /// Asks the peer to dial, again and again until a link works.
    async fn request_link(
        &self,
        channel: ChannelId,
        peer: Member,
        pinned: Option<usize>,
        history: &LinkHistory,
    ) -> Result<()> {
        let rail =
            pinned.and_then(|rail| self.topology().peer_rail(peer, rail)).map(|rail| rail as u32);
        let peers = &self.rail_actors.peers;
        let permits = self.permits(peer, None);
        let links = || self.plane.links_of(channel).filter(|links| !is_working(links));
        let is_wanted =
            || links().is_some_and(|links| links.iter().all(|link| link.1 == LinkState::Silent));
        let request = async || {
            let _permit = permits.acquire().await;
            if !is_wanted() {
                return Ok(());
            }
            let request =
                LinkRequest { member: self.me, lost_generation: history.lost.get(), rail };
            let call =
                async { SchedulerClient::new(peers.connection(peer)?).open_link(request).await };
            let problem = match peers.round_trip().within(FIRST_LIMIT, call).await {
                Some(Err(status)) if is_gone(&status) => {
                    return Err(self.plane.names.seen_lost(
                        peer,
                        "it refuses connections",
                        self.me,
                    ));
                }
                Some(Err(status)) => describe(&status),
                Some(Ok(_)) => "it cannot connect back".into(),
                None => "it does not answer".into(),
            };
            self.problems.borrow_mut().insert(channel, DialError::Failed(problem));
            Ok(())
        };
        let requests = async {
            let mut backoff = Backoff::new(FIRST_REQUEST_PAUSE, LONGEST_REQUEST_PAUSE);
            loop {
                request().await?;
                sleep(backoff.pause()).await;
            }
        };
        let linked = async {
            while links().is_some() {
                history.changed.notified().await;
            }
        };
        tokio::select! {
            biased;
            () = linked => Ok(()),
            error = requests => error,
        }
    }
}
