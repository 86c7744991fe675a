//! Watches each channel's links: which to ping, which to close, and whether any path is left.
//!
//! A silent link is closed only if another link to that peer works. Otherwise it stays open, since TCP is
//! still retrying on it, and a [`LinkEvent::LinkSilent`] asks for another link to be dialled.

use crate::link::{AckDue, Link, LinkState};
use crate::watchdog::Observation;
use crate::{ChannelId, Channels, FenceReason, LinkEvent, LinkIds};
use allrail_rail::{Health, LinkId};
use allrail_types::Timeout;
use std::time::Duration;

/// A channel with several links is watched for this long after its last frame. Both ends then find
/// a dead link at the same time, rather than each when it next sends.
const WATCH_AFTER_TRAFFIC: Duration = Duration::from_secs(2);
/// A relayed link has at least this many of its own timeouts to get a frame acknowledged.
const RELAYED_TIMEOUTS: u32 = 4;
/// How often the receiver of a relayed link says that a long frame is still coming in.
const REPORT_PERIOD: Duration = Duration::from_millis(100);

/// How long links may be silent.
#[derive(Clone, Copy, Debug)]
pub struct LinkTimeouts {
    /// How long a link may show no sign of life before it counts as silent. It is pinged after a
    /// quarter of that.
    pub silence: Timeout,
    /// How long frames may wait with no link that works.
    pub no_path: Duration,
}

impl Channels {
    /// The links whose health should be fetched from their rails before the next tick, each with its rail.
    pub fn links_to_check(&self) -> Vec<(usize, LinkId)> {
        let wanted = self.links.iter().filter(|(_, link)| link.watchdog.wants_health());
        wanted.map(|(_, link)| (link.info.rail, link.id)).collect()
    }

    /// Records a link's health, as its rail reports it.
    pub fn observe(&mut self, id: LinkId, health: Health) {
        if self.has_link(id) {
            self.link(id).watchdog.observe(health);
        }
    }

    /// Pings the confirmed links that `picks` selects. They count as silent unless an answer comes soon.
    pub(crate) fn doubt(&mut self, peer: ChannelId, picks: impl Fn(&Link) -> bool) {
        for &key in &self.channels[peer as usize].links {
            let link = &mut self.links[key as usize];
            if link.confirmed && !link.info.lossless && picks(link) {
                link.watchdog.doubt();
                link.schedule_ack(AckDue::Ping);
            }
        }
        self.list(peer);
    }

    /// Handles the peer's report that it cannot get through on its links up to this `generation`.
    /// Those links count as silent unless something arrives on them soon.
    pub fn doubt_up_to(&mut self, peer: ChannelId, generation: u64) {
        self.doubt(peer, |link| link.info.generation <= generation);
    }

    /// Whether the channel has lost a link or has none that works, and nothing has got through since.
    pub fn is_stalled(&self, peer: ChannelId) -> bool {
        self.channels[peer as usize].is_stalled
    }

    /// Advances the watchdogs by `elapsed`: one tick. Returns whether there is still anything to watch.
    pub fn watch(&mut self, elapsed: Duration, timeouts: LinkTimeouts) -> bool {
        self.watched += elapsed;
        let mut watching = false;
        for index in 0..self.opened.len() {
            let peer = self.opened[index].channel;
            watching |= self.tick_watchdogs(index, elapsed, timeouts.silence);
            watching |= self.fence_worse_links(peer);
            watching |= self.check_for_stall(index, elapsed, timeouts.no_path);
        }
        watching
    }

    fn tick_watchdogs(&mut self, index: usize, elapsed: Duration, timeout: Timeout) -> bool {
        let state = &mut self.opened[index];
        let peer = state.channel;
        let channel = &mut self.channels[state.channel as usize];
        let frames = channel.log.end() + channel.arrivals.count();
        let moved = std::mem::replace(&mut state.frames, frames) != frames;
        let is_needed = moved || channel.is_stalled || !channel.log.is_empty();
        state.watch_for =
            if is_needed { WATCH_AFTER_TRAFFIC } else { state.watch_for.saturating_sub(elapsed) };
        let is_alone = channel.links.len() == 1;
        let has_silent = channel.links.iter().any(|&at| self.links[at as usize].watchdog.is_silent);
        let watches_all = !is_alone && (has_silent || !state.watch_for.is_zero());
        let mut watching = false;
        let mut owes = false;
        let mut has_recovered = false;
        for &key in &channel.links {
            let link = &mut self.links[key as usize];
            if link.info.lossless {
                continue;
            }
            let has_delivered = link.estimator.has_delivered_since_asked();
            let observation = Observation {
                now: self.watched,
                elapsed,
                timeout,
                is_watched: watches_all || !link.confirmed || link.estimator.backlog > 0,
                is_stuck: link.estimator.backlog > 0 && !has_delivered,
                is_ping_unsent: link.ack_due == AckDue::Ping && !link.ack_in_rail,
                is_relayed: link.info.relay.is_some(),
                is_alone,
            };
            // A relay passes on only whole frames, so the sender cannot see this progress.
            let is_mid_payload = link.watchdog.heard && !link.incoming_payloads.is_empty();
            if observation.is_relayed && is_mid_payload && self.watched >= link.report_at {
                link.report_at = self.watched + REPORT_PERIOD;
                link.schedule_ack(AckDue::Standalone);
            }
            let was_silent = link.watchdog.is_silent;
            if link.watchdog.tick(&observation) {
                link.schedule_ack(AckDue::Ping);
            }
            match (was_silent, link.watchdog.is_silent) {
                (false, true) => self.events.push_back(LinkEvent::LinkSilent(peer, link.info)),
                (true, false) if link.confirmed => {
                    has_recovered = true;
                    // The peer may have been told of the silence.
                    link.schedule_ack(AckDue::Piggyback);
                    self.events.push_back(LinkEvent::LinkUp(peer, link.info));
                }
                _ => {}
            }
            owes |= link.ack_due != AckDue::Nothing;
            watching |= observation.is_watched || link.watchdog.is_waiting();
        }
        if has_recovered {
            // All may have been silent for one reason, such as a peer that was stopped.
            channel.links.iter().for_each(|&key| self.links[key as usize].watchdog.restart());
        }
        if owes {
            self.list(peer);
        }
        watching
    }

    /// Asks to fence the links that another link outdoes. Returns whether some links carry no frames.
    fn fence_worse_links(&mut self, peer: ChannelId) -> bool {
        let channel = &self.channels[peer as usize];
        let links = || channel.links.iter().map(|&key| &self.links[key as usize]);
        if channel.links.len() < 2 {
            return false;
        }
        for link in links() {
            let mut others =
                links().filter(|other| other.confirmed && !other.watchdog.is_in_doubt());
            // The far end may have heard a new link already, and has then closed the one that it replaces.
            let may_replace =
                !link.confirmed && others.clone().any(|old| old.info.path == link.info.path);
            if others.clone().any(|other| other.info.tier < link.info.tier) {
                self.events.push_back(LinkEvent::Fence(link.id, FenceReason::Needless));
            } else if !may_replace
                && others.any(|other| link.watchdog.is_worse_than(&other.watchdog, self.watched))
            {
                self.events.push_back(LinkEvent::Fence(link.id, FenceReason::Silent));
            }
        }
        channel.usable < channel.links.len()
    }

    /// Reports a channel that has had no working link for too long. Returns whether the channel is stalled.
    fn check_for_stall(&mut self, index: usize, elapsed: Duration, limit: Duration) -> bool {
        let state = &mut self.opened[index];
        let channel = &mut self.channels[state.channel as usize];
        let mut links = channel.links.iter().map(|&key| &self.links[key as usize]);
        let has_link = links.clone().any(|link| link.state() == LinkState::Working);
        let is_opening = links.clone().any(|link| link.state() == LinkState::Opening);
        // TCP's acknowledgements reach only the first relay, and the peer's own queue behind its
        // data. So a relayed link gets several of its own timeouts, which grow with those queues.
        let relayed = links.clone().filter(|link| link.info.relay.is_some());
        let limit =
            relayed.map(|link| RELAYED_TIMEOUTS * link.watchdog.limit()).fold(limit, Duration::max);
        // A new link is no progress: it may pass its handshake and nothing more.
        let has_moved = std::mem::replace(&mut state.acked, channel.log.acked) != channel.log.acked
            || links.any(|link| link.confirmed && link.watchdog.is_flowing);
        channel.wanted &= !has_link && !channel.closed;
        let is_needed = channel.wanted || !channel.log.is_empty();
        channel.is_stalled = is_needed && (!has_link || (channel.is_stalled && !has_moved));
        state.stalled = if channel.is_stalled { state.stalled + elapsed } else { Duration::ZERO };
        // The far end closes an old link when it hears a new one, which is then about to work.
        let limit = if is_opening { limit.saturating_mul(2) } else { limit };
        if state.stalled >= limit && !has_link {
            state.stalled = Duration::ZERO;
            self.events.push_back(LinkEvent::NoPath(state.channel));
        }
        channel.is_stalled
    }

    /// The peer has answered on a new link, so the link may carry frames.
    #[cold]
    pub(super) fn confirm(&mut self, id: LinkId) {
        let link = &mut self.links[LinkIds::key(id)];
        link.confirmed = true;
        let peer = link.channel;
        let info = link.info;
        self.events.push_back(LinkEvent::LinkUp(peer, info));
        self.replace_older(peer, info);
        // A worse path is dialled only when the better ones seem dead.
        self.doubt(peer, |other| {
            other.info.tier < info.tier && other.info.generation < info.generation
        });
        self.sort_links(peer);
    }
}
