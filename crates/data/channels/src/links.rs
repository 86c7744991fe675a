//! Adds, ranks and removes a channel's links.

use crate::link::{AckDue, Link, LinkInfo};
use crate::{
    ChannelId, Channels, FenceReason, IncomingPayload, LinkEvent, LinkIds, LinkState, WatchState,
};
use allrail_rail::LinkId;
use allrail_types::Member;

/// The most links on one path that the peer has not answered on yet.
const MAX_OPENING: usize = 4;

/// What is left of a link that is down.
pub struct LostLink {
    /// Its channel.
    pub channel: ChannelId,
    /// The link's rail and path.
    pub info: LinkInfo,
    /// Whether the link was carrying frames.
    pub in_use: bool,
    /// Whether the link has been seen to deliver long frames.
    pub has_carried_data: bool,
    /// The payloads that had not fully arrived.
    pub incoming_payloads: Vec<IncomingPayload>,
}

impl Channels {
    /// A link that has not been taken down.
    #[inline]
    pub(crate) fn link(&mut self, id: LinkId) -> &mut Link {
        &mut self.links[LinkIds::key(id)]
    }

    /// Every link to another member, with its channel and its rail.
    pub fn all_links(&self) -> impl Iterator<Item = (LinkId, ChannelId, usize)> {
        self.links().map(|link| (link.id, link.channel, link.info.rail))
    }

    /// A channel's links and their states, best first.
    pub fn links_of(&self, peer: ChannelId) -> impl Iterator<Item = (LinkId, LinkInfo, LinkState)> {
        self.links_in(peer).map(|link| (link.id, link.info, link.state()))
    }

    /// The channel of a link that is still there.
    #[inline]
    pub fn channel_of(&mut self, id: LinkId) -> ChannelId {
        self.link(id).channel
    }

    /// The rail of a link, unless that link is gone.
    pub fn rail_of(&mut self, id: LinkId) -> Option<usize> {
        self.has_link(id).then(|| self.link(id).info.rail)
    }

    /// Notes that part of a frame has arrived on a link, which shows that the link works.
    #[inline]
    pub fn on_partial_frame(&mut self, id: LinkId) {
        self.link(id).watchdog.heard = true;
    }

    pub(crate) fn has_link(&self, id: LinkId) -> bool {
        self.links.get(LinkIds::key(id)).is_some_and(|link| link.id == id)
    }

    /// The links to other members.
    pub(crate) fn links(&self) -> impl Iterator<Item = &Link> {
        self.opened.iter().flat_map(|state| self.links_in(state.channel))
    }

    /// A channel's links, best first.
    #[inline]
    pub(crate) fn links_in(&self, peer: ChannelId) -> impl Iterator<Item = &Link> + Clone {
        self.channels[peer as usize].links.iter().map(|&key| &self.links[key as usize])
    }

    /// Whether the peer has left. No frames are kept for such a peer.
    pub fn is_closed(&self, peer: ChannelId) -> bool {
        self.channels[peer as usize].closed
    }

    pub(super) fn open(&mut self, peer: ChannelId) {
        if !std::mem::replace(&mut self.channels[peer as usize].opened, true) {
            self.opened.push(WatchState { channel: peer, ..WatchState::default() });
        }
    }

    /// Marks the channel as needing a link until it has one, even though no frame waits.
    pub fn want(&mut self, peer: ChannelId) {
        self.open(peer);
        self.channels[peer as usize].wanted = true;
    }

    /// Adds a link to a channel, and returns its id.
    pub fn link_up(&mut self, peer: ChannelId, info: LinkInfo) -> LinkId {
        self.open(peer);
        let id = self.ids.next(self.links.vacant_key());
        let mut link = Link::new(id, peer, info);
        if let Some(older) = self.links_in(peer).filter(|other| other.info.path == info.path).last()
        {
            link.watchdog = older.watchdog.successor();
        }
        link.confirmed = self.channels[peer as usize].is_loopback;
        if !link.confirmed {
            link.schedule_ack(AckDue::Ping);
        }
        // The peer may already use a link that is unconfirmed here, so close one only if there are
        // too many.
        let opening =
            self.links_in(peer).filter(|other| other.info.path == info.path && !other.confirmed);
        let oldest = opening.clone().min_by_key(|other| other.info.generation);
        let surplus = oldest.filter(|_| opening.count() >= MAX_OPENING).map(|oldest| oldest.id);
        self.events.extend(surplus.map(|id| LinkEvent::Fence(id, FenceReason::Replaced)));
        let key = self.links.insert(link);
        self.channels[peer as usize].links.push(key as u32);
        self.sort_links(peer);
        id
    }

    /// Asks to fence the older links on the same path as `info`.
    pub(super) fn replace_older(&mut self, peer: ChannelId, info: LinkInfo) {
        for &key in &self.channels[peer as usize].links {
            let link = &self.links[key as usize];
            if link.info.path == info.path && link.info.generation < info.generation {
                self.events.push_back(LinkEvent::Fence(link.id, FenceReason::Replaced));
            }
        }
    }

    /// Removes a fenced link, and queues its unacknowledged frames for replay.
    pub fn link_down(&mut self, id: LinkId) -> LostLink {
        let link = self.links.remove(LinkIds::key(id));
        let channel = &mut self.channels[link.channel as usize];
        let position = channel.links.iter().position(|&key| key as usize == LinkIds::key(id));
        let position = position.expect("a link is in its channel");
        let in_use = position < channel.usable;
        channel.links.remove(position);
        channel.is_stalled |= in_use;
        channel.log.requeue(id, &mut self.memory);
        for incoming in &link.incoming_payloads {
            if let IncomingPayload::Direct { owner, .. } = incoming {
                self.memory.returned.push_back((*owner, false));
            }
        }
        self.sort_links(link.channel);
        self.schedule_ack(link.channel, AckDue::Piggyback);
        LostLink {
            channel: link.channel,
            info: link.info,
            in_use,
            has_carried_data: link.estimator.has_carried_data(),
            incoming_payloads: link.incoming_payloads.into(),
        }
    }

    /// Sets this member's order of rails, best first.
    pub fn prefer(&mut self, rails: &[usize]) {
        rails.iter().enumerate().for_each(|(order, &rail)| self.preference[rail] = order);
        (0..self.opened.len()).for_each(|index| self.sort_links(self.opened[index].channel));
    }

    /// Sorts a channel's links, and decides which of them carry frames.
    pub(super) fn sort_links(&mut self, peer: ChannelId) {
        let channel = &mut self.channels[peer as usize];
        let links = &mut self.links;
        channel.links.sort_by_key(|&key| {
            let Link { confirmed, info, .. } = links[key as usize];
            (!confirmed, info.tier, self.preference[info.rail], info.path)
        });
        let best = channel.links.first().map(|&key| &links[key as usize]);
        let tier = best.filter(|link| link.confirmed).map(|link| link.info.tier);
        let in_use = |link: &Link| link.confirmed && Some(link.info.tier) == tier;
        channel.usable = channel.links.iter().filter(|&&key| in_use(&links[key as usize])).count();
        let is_direct =
            |link: &&Link| link.info.lossless && channel.usable == 1 && !channel.is_loopback;
        channel.direct_link = best.filter(is_direct).map(|link| (link.info.rail, link.id));
        for &key in &channel.links {
            let link = &mut links[key as usize];
            link.wants_filler =
                channel.usable > 1 && in_use(link) && link.estimator.is_stale(0, (self.clock)());
        }
        if !channel.is_loopback {
            self.list(peer);
        }
    }

    /// Stops sending to one member, or to all, for good. Their links must already be fenced.
    pub fn close(&mut self, only: Option<Member>) {
        let (first, stride) = only.map_or((0, 1), |member| (member, self.members));
        for peer in self.all().skip(first as usize).step_by(stride as usize) {
            let channel = &mut self.channels[peer as usize];
            channel.closed = true;
            channel.log.abandon(&mut self.memory);
            while let Some(id) = self.links_in(peer).last().map(|link| link.id) {
                self.link_down(id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_has_yet_to_answer_outlasts_a_newer_one_unless_there_are_many() {
        let mut channels = Channels::new(1, 2, 1, Default::default);
        let mut open = |generation| {
            let id = channels.link_up(0, LinkInfo { generation, ..LinkInfo::default() });
            let fenced = channels.events.drain(..).find_map(|event| match event {
                LinkEvent::Fence(id, _) => Some(id),
                _ => None,
            });
            (id, fenced)
        };
        let opened = [1, 2, 3, 4, 5].map(&mut open);
        assert_eq!(opened.map(|link| link.1), [None, None, None, None, Some(opened[0].0)]);
    }
}
