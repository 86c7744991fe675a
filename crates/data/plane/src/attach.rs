//! Adds links to the data plane, and removes them.

use crate::ticket::Wakeups;
use crate::{DataPlane, PlaneEvent};
use allrail_engine::{ChannelId, LinkInfo, LinkState};
use allrail_rail::{Link, LinkId, Sink};
use allrail_types::Member;
use allrail_wire::Label;
use std::io;

/// The most relayed links that pass through one member.
const MAX_RELAYED: usize = 1024;

impl DataPlane {
    /// A channel's links and their states, best first. `None` if the channel is closed.
    pub fn links_of(&self, channel: ChannelId) -> Option<Vec<(LinkInfo, LinkState)>> {
        let engine = self.engine.lock();
        engine
            .is_open(channel)
            .then(|| engine.links_of(channel).map(|(_, info, state)| (info, state)).collect())
    }

    /// Starts to use a link to `peer`, unless its path already has a newer link.
    pub fn attach(&self, rail: usize, peer: Member, link: Link) -> io::Result<()> {
        let mut device = self.rails.one(rail).lock();
        let mut engine = self.engine.lock();
        let Label { generation, path, tier, .. } = link.label;
        let channel = engine.channel(peer, link.label.has(Label::PINNED).then_some(rail));
        let is_newer = |info: LinkInfo| info.path == path && info.generation >= generation;
        let is_current = engine.is_open(channel) && engine.is_current_link(peer, generation);
        if !is_current || engine.links_of(channel).any(|(_, info, _)| is_newer(info)) {
            return Ok(());
        }
        let relay = Some(link.peer).filter(|_| !link.label.route().is_empty());
        let lossless = device.lossless() && relay.is_none();
        let id =
            engine.link_up(channel, LinkInfo { rail, path, tier, generation, lossless, relay });
        let outcome = device.attach(id, link);
        match &outcome {
            Ok(()) => device.health(id).into_iter().for_each(|health| engine.observe(id, health)),
            Err(cause) => engine.down(id, io::Error::other(cause.to_string())),
        }
        while let Some(event) = engine.next_event() {
            self.tell(PlaneEvent::Engine(event));
        }
        outcome.inspect(|()| self.tell(PlaneEvent::Attached))
    }

    /// Fetches from the rails the health of the links that may be silent, and gives it to the engine.
    pub(crate) fn check_links(&self) {
        let links = self.engine.lock().links_to_check();
        for (rail, link) in links {
            let health = self.with_rail(rail, |rail, _| rail.health(link));
            health.into_iter().for_each(|health| self.engine.lock().observe(link, health));
        }
    }

    /// Starts to pass frames between two links, each given with its rail.
    pub fn splice(&self, links: [(usize, Link); 2]) {
        let mut rails = self.rails.lock();
        let mut engine = self.engine.lock();
        if engine.has_failed()
            || engine.links().filter(|link| link.2.is_none()).count() >= 2 * MAX_RELAYED
        {
            return;
        }
        let ids = engine.splice([links[0].0, links[1].0]);
        for (id, (rail, link)) in ids.into_iter().zip(links) {
            if let Err(cause) = rails.get(rail).attach(id, link) {
                engine.down(id, cause);
            }
        }
        self.tell(PlaneEvent::Attached);
    }

    /// Fences a link and reports it down, unless it is gone already.
    pub fn close_link(&self, link: LinkId, cause: &str) {
        let mut wakeups = Wakeups::default();
        let mut rails = self.rails.lock();
        let mut engine = self.engine.lock();
        if let Some(rail) = engine.rail_of(link) {
            rails.get(rail).fence(link);
            engine.down(link, io::Error::other(cause));
            self.collect_finished(&mut engine, &mut wakeups);
        }
    }

    /// A number that changes whenever payload moves.
    pub fn activity(&self) -> u64 {
        self.engine.lock().activity()
    }

    /// Whether this member is relaying any link.
    pub fn is_relaying(&self) -> bool {
        self.engine.lock().links().any(|link| link.2.is_none())
    }
}
