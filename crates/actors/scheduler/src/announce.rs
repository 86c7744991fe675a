//! Tells the user of each rail that is lost or recovered.

use crate::scheduler::{Announcement, Scheduler};
use actix::prelude::*;
use allrail_engine::{ChannelId, LinkInfo, LinkState};
use std::time::{Duration, Instant};
use tracing::{Span, info_span};

/// How long each line is held back. A peer that leaves or dies closes its links too, and that is no
/// loss of a rail.
const HOLD: Duration = Duration::from_millis(150);
/// The same while the peer has no working link, so that the news of its departure may still come.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

impl Scheduler {
    /// Announces that a link's rail is lost, unless that is known. Returns the span of the failover.
    pub(crate) fn announce_rail_lost(
        &mut self,
        channel: ChannelId,
        info: LinkInfo,
        cause: &str,
        may_have_left: bool,
        context: &mut Context<Self>,
    ) -> Span {
        let me = self.wiring.me;
        let (peer, _) = self.plane.engine().peer_and_rail(channel);
        if info.relay.is_some() || !self.plane.losses.lock()[info.rail].peers.insert(peer) {
            return Span::none();
        }
        let rail = self.plane.rail_names[info.rail].clone();
        let names = &self.plane.names;
        let line = format!("{} lost rail {rail} to {}: {cause}", names.one(me), names.one(peer));
        let lost = Some(info.rail);
        let since = Instant::now();
        self.hold(Announcement { channel, line, lost, may_have_left, since }, context);
        info_span!(
            "allrail.failover",
            allrail.rank = me,
            allrail.peer = peer,
            allrail.rail = rail,
            allrail.cause = cause
        )
    }

    /// Announces that a link's rail is back, if it was announced as lost.
    pub(crate) fn announce_rail_back(
        &mut self,
        channel: ChannelId,
        info: LinkInfo,
        context: &mut Context<Self>,
    ) {
        let me = self.wiring.me;
        let (peer, _) = self.plane.engine().peer_and_rail(channel);
        if info.relay.is_none() && self.plane.losses.lock()[info.rail].peers.remove(&peer) {
            let rail = &self.plane.rail_names[info.rail];
            let names = &self.plane.names;
            let line = format!("{} has rail {rail} to {} back", names.one(me), names.one(peer));
            let since = Instant::now();
            self.hold(
                Announcement { channel, line, lost: None, may_have_left: false, since },
                context,
            );
        }
    }

    fn hold(&mut self, announcement: Announcement, context: &mut Context<Self>) {
        self.announcements.push_back(announcement);
        if self.announcements.len() == 1 {
            context.run_later(HOLD, Self::flush_announcements);
        }
    }

    /// Logs the lines that are due, in order. Drops those about a peer that has gone.
    fn flush_announcements(&mut self, context: &mut Context<Self>) {
        while let Some(Announcement { channel, may_have_left, since, .. }) =
            self.announcements.front()
        {
            let links = self.plane.links_of(*channel);
            let has_no_link =
                |links: &Vec<(LinkInfo, _)>| links.iter().all(|link| link.1 != LinkState::Working);
            let hold = match *may_have_left && links.as_ref().is_some_and(has_no_link) {
                true => self.plane.round_trip.stretch(LONGEST_HOLD),
                false => HOLD,
            };
            if links.is_some() && since.elapsed() < hold {
                context.run_later(HOLD / 3, Self::flush_announcements);
                return;
            }
            if let Some(Announcement { line, lost, .. }) =
                self.announcements.pop_front().filter(|_| links.is_some())
            {
                lost.inspect(|&rail| self.plane.losses.lock()[rail].count += 1);
                tracing::warn!("{line}");
                (self.wiring.on_event)(line);
            }
        }
    }
}
