//! Watches each channel's links: which to ping, which to close, and whether any path is left.
//!
//! A silent link is closed only if another link to that peer works. Otherwise it stays open, since TCP is
//! still retrying on it, and a [`LinkEvent::LinkSilent`] asks for another link to be dialled.

use crate::link::{Due, Ids, Link, LinkState};
use crate::watchdog::Situation;
use crate::{ChannelId, Channels};
use crate::{LinkEvent, Reason};
use allrail_rail::{Health, LinkId};
use allrail_types::Timeout;
use std::time::Duration;

/// A channel with several links is watched for this long after its last frame. Both ends then find
/// a dead link at the same time, rather than each when it next sends.
const WARMTH: Duration = Duration::from_secs(2);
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

/// What the monitor remembers of one channel between ticks.
#[derive(Default)]
pub struct Monitor {
    pub channel: ChannelId,
    frames: u64,
    acked: u64,
    warmth: Duration,
    /// How long the channel has been stalled.
    stalled: Duration,
}

impl Monitor {
    pub fn new(channel: ChannelId) -> Self {
        Self { channel, ..Self::default() }
    }
}

impl Channels {
    /// The links whose health should be fetched from their rails before the next tick, each with its rail.
    pub fn links_to_check(&self) -> Vec<(usize, LinkId)> {
        let wanted = self.links.iter().filter(|(_, link)| link.watchdog.wants_health());
        wanted.map(|(_, link)| (link.way.rail, link.id)).collect()
    }

    /// Records a link's health, as its rail reports it.
    pub fn observe(&mut self, id: LinkId, health: Health) {
        if self.has_link(id) {
            self.link(id).watchdog.observe(health);
        }
    }

    /// Pings the confirmed links that `picks` selects. They count as silent unless an answer comes soon.
    pub(crate) fn doubt(&mut self, peer: ChannelId, picks: impl Fn(&Link) -> bool) {
        for &place in &self.channels[peer as usize].links {
            let link = &mut self.links[place as usize];
            if link.proven && !link.way.lossless && picks(link) {
                link.watchdog.doubt();
                link.owe(Due::Question);
            }
        }
        self.list(peer);
    }

    /// Handles the peer's report that it cannot get through on its links up to this `generation`.
    /// Those links count as silent unless something arrives on them soon.
    pub fn doubt_up_to(&mut self, peer: ChannelId, generation: u64) {
        self.doubt(peer, |link| link.way.generation <= generation);
    }

    /// Whether the channel has lost a link or has none that works, and nothing has got through since.
    pub fn is_stalled(&self, peer: ChannelId) -> bool {
        self.channels[peer as usize].troubled
    }

    /// Advances the watchdogs by `elapsed`: one tick. Returns whether there is still anything to watch.
    pub fn watch(&mut self, elapsed: Duration, timeouts: LinkTimeouts) -> bool {
        self.watched += elapsed;
        let mut watching = false;
        for index in 0..self.opened.len() {
            let peer = self.opened[index].channel;
            watching |= self.look_at_links(index, elapsed, timeouts.silence);
            watching |= self.leave_worse_links(peer);
            watching |= self.look_for_a_path(index, elapsed, timeouts.no_path);
        }
        watching
    }

    fn look_at_links(&mut self, index: usize, elapsed: Duration, timeout: Timeout) -> bool {
        let monitor = &mut self.opened[index];
        let peer = monitor.channel;
        let channel = &mut self.channels[monitor.channel as usize];
        let frames = channel.log.end() + channel.inbox.count();
        let moved = std::mem::replace(&mut monitor.frames, frames) != frames;
        let is_needed = moved || channel.troubled || !channel.log.is_empty();
        monitor.warmth = if is_needed { WARMTH } else { monitor.warmth.saturating_sub(elapsed) };
        let is_alone = channel.links.len() == 1;
        let has_silent = channel.links.iter().any(|&at| self.links[at as usize].watchdog.is_silent);
        let is_warm = !is_alone && (has_silent || !monitor.warmth.is_zero());
        let mut watching = false;
        let mut owes = false;
        let mut has_recovered = false;
        for &place in &channel.links {
            let link = &mut self.links[place as usize];
            if link.way.lossless {
                continue;
            }
            let has_delivered = link.gauge.has_delivered_since_asked();
            let situation = Situation {
                now: self.watched,
                elapsed,
                timeout,
                is_watched: is_warm || !link.proven || link.gauge.backlog > 0,
                is_stuck: link.gauge.backlog > 0 && !has_delivered,
                is_behind: link.due == Due::Question && !link.ack_in_rail,
                is_relayed: link.way.relay.is_some(),
                is_alone,
            };
            // A relay passes on only whole frames, so the sender cannot see this progress.
            let is_landing = link.watchdog.heard && !link.landings.is_empty();
            if situation.is_relayed && is_landing && self.watched >= link.report_at {
                link.report_at = self.watched + REPORT_PERIOD;
                link.owe(Due::Ack);
            }
            let was_silent = link.watchdog.is_silent;
            if link.watchdog.look(&situation) {
                link.owe(Due::Question);
            }
            match (was_silent, link.watchdog.is_silent) {
                (false, true) => self.events.push_back(LinkEvent::LinkSilent(peer, link.way)),
                (true, false) if link.proven => {
                    has_recovered = true;
                    // The peer may have been told of the silence.
                    link.owe(Due::News);
                    self.events.push_back(LinkEvent::LinkUp(peer, link.way));
                }
                _ => {}
            }
            owes |= link.due != Due::Nothing;
            watching |= situation.is_watched || link.watchdog.is_waiting();
        }
        if has_recovered {
            // All may have been silent for one reason, such as a peer that was stopped.
            channel.links.iter().for_each(|&place| self.links[place as usize].watchdog.excuse());
        }
        if owes {
            self.list(peer);
        }
        watching
    }

    /// Asks to fence the links that another link outdoes. Returns whether some links carry no frames.
    fn leave_worse_links(&mut self, peer: ChannelId) -> bool {
        let channel = &self.channels[peer as usize];
        let links = || channel.links.iter().map(|&place| &self.links[place as usize]);
        if channel.links.len() < 2 {
            return false;
        }
        for link in links() {
            let mut others = links().filter(|other| other.proven && !other.watchdog.is_in_doubt());
            // The far end may have heard a new link already, and has then closed the one that it replaces.
            let may_replace =
                !link.proven && others.clone().any(|old| old.way.path == link.way.path);
            if others.clone().any(|other| other.way.tier < link.way.tier) {
                self.events.push_back(LinkEvent::Fence(link.id, Reason::Needless));
            } else if !may_replace
                && others.any(|other| link.watchdog.is_worse_than(&other.watchdog, self.watched))
            {
                self.events.push_back(LinkEvent::Fence(link.id, Reason::Silent));
            }
        }
        channel.usable < channel.links.len()
    }

    /// Reports a channel that has had no working link for too long. Returns whether the channel is stalled.
    fn look_for_a_path(&mut self, index: usize, elapsed: Duration, limit: Duration) -> bool {
        let monitor = &mut self.opened[index];
        let channel = &mut self.channels[monitor.channel as usize];
        let mut links = channel.links.iter().map(|&place| &self.links[place as usize]);
        let has_link = links.clone().any(|link| link.state() == LinkState::Working);
        // TCP's acknowledgements reach only the first relay, and the peer's own queue behind its
        // data. So a relayed link gets several of its own timeouts, which grow with those queues.
        let relayed = links.clone().filter(|link| link.way.relay.is_some());
        let limit =
            relayed.map(|link| RELAYED_TIMEOUTS * link.watchdog.limit()).fold(limit, Duration::max);
        // A new link is no progress: it may pass its handshake and nothing more.
        let has_moved = std::mem::replace(&mut monitor.acked, channel.log.acked)
            != channel.log.acked
            || links.any(|link| link.proven && link.watchdog.is_flowing);
        channel.wanted &= !has_link && !channel.closed;
        let is_needed = channel.wanted || !channel.log.is_empty();
        channel.troubled = is_needed && (!has_link || (channel.troubled && !has_moved));
        monitor.stalled = if channel.troubled { monitor.stalled + elapsed } else { Duration::ZERO };
        if monitor.stalled >= limit && !has_link {
            monitor.stalled = Duration::ZERO;
            self.events.push_back(LinkEvent::NoPath(monitor.channel));
        }
        channel.troubled
    }

    /// The peer has answered on a new link, so the link may carry frames.
    #[cold]
    pub(super) fn prove(&mut self, id: LinkId) {
        let link = &mut self.links[Ids::place(id)];
        link.proven = true;
        let peer = link.channel;
        let way = link.way;
        self.events.push_back(LinkEvent::LinkUp(peer, way));
        self.replace_older(peer, way);
        // A worse path is dialled only when the better ones seem dead.
        self.doubt(peer, |other| {
            other.way.tier < way.tier && other.way.generation < way.generation
        });
        self.rank_links(peer);
    }
}
