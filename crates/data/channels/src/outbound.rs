//! Gives each frame to the link on which it would arrive first.

use crate::estimator::TIMED_BYTES;
use crate::limits::cost;
use crate::link::{AckDue, Link};
use crate::{CallId, ChannelId, Channels, LinkIds};
use allrail_rail::{LinkId, Span, Transfer};
use allrail_wire::{Header, Kind};
use std::time::Duration;

/// The payload of a filler frame, which measures a link that has no traffic of its own.
static FILLER: [u8; 64 << 10] = [0; _];
/// A shorter frame takes the preferred link, unless that would take twice as long as the best.
const SMALL_BYTES: usize = 4 << 10;
/// A link gets this many long frames in a row, if it carries them in this time. Adjacent pieces then
/// share a run on RDMA, and a batch of reports on any rail.
const BURST_FRAMES: usize = 8;
const BURST_FRAME_BYTES: usize = 128 << 10;
const BURST_TIME: Duration = Duration::from_millis(1);

/// A frame, its rail, and the call whose piece it is.
pub type Outgoing = (usize, Transfer, Option<CallId>);

impl Channels {
    /// The next frame to another member.
    #[inline]
    pub fn next_transfer(&mut self) -> Option<Outgoing> {
        self.next_of(0)
    }

    /// The next frame from this member to itself.
    #[inline]
    pub fn next_loopback(&mut self) -> Option<Transfer> {
        self.listed[1].front()?;
        Some(self.next_of(1)?.1)
    }

    #[inline]
    fn next_of(&mut self, list: usize) -> Option<Outgoing> {
        while let Some(&peer) = self.listed[list].front() {
            if let Some((rail, mut transfer, call)) =
                self.next_frame(peer).or_else(|| self.next_ack_or_filler(peer))
            {
                self.channels[peer as usize].arrivals.write_ack(&mut transfer.header);
                return Some((rail, transfer, call));
            }
            self.channels[peer as usize].listed = false;
            self.listed[list].pop_front();
        }
        None
    }

    #[inline]
    fn next_frame(&mut self, peer: ChannelId) -> Option<Outgoing> {
        let channel = &mut self.channels[peer as usize];
        let (number, len) = channel.log.peek()?;
        let (key, now) = match channel.usable {
            0 => return None,
            1 => (channel.links[0], None),
            _ => {
                let now = (self.clock)();
                (self.fastest(peer, len, now)?, Some(now))
            }
        };
        let channel = &mut self.channels[peer as usize];
        let link = &mut self.links[key as usize];
        let paced = now.is_some() || link.info.relay.is_some();
        if paced && link.estimator.backlog >= link.window() {
            return None;
        }
        let (mut transfer, call) = channel.log.take(link.id, link.info.lossless, &self.memory);
        link.unsent += len as u64;
        if !link.info.lossless {
            let now = now.filter(|_| len >= TIMED_BYTES);
            link.estimator.on_send(Some(number), cost(len), now);
            if now.is_some() || (paced && link.estimator.backlog >= link.window() / 2) {
                transfer.header.flags |= Header::ACK_NOW;
            }
        }
        if link.ack_due == AckDue::Piggyback && !channel.arrivals.has_gaps() {
            link.ack_due = AckDue::Nothing;
        }
        Some((link.info.rail, transfer, call))
    }

    /// Picks the link for a frame. An unmeasured link gets no long frame, so a slow one never holds
    /// up a call.
    fn fastest(&mut self, peer: ChannelId, len: usize, now: Duration) -> Option<u32> {
        let channel = &self.channels[peer as usize];
        let usable = &channel.links[..channel.usable];
        let estimate =
            |&key: &u32| Some((key, self.links[key as usize].estimator.estimate(cost(len), now)?));
        let best = usable.iter().filter_map(estimate).min_by(|a, b| a.1.total_cmp(&b.1));
        if len < SMALL_BYTES {
            let will_do = |&(_, takes): &_| best.is_some_and(|best| takes <= 2.0 * best.1);
            return Some(
                usable.iter().filter_map(estimate).find(will_do).map_or(usable[0], |link| link.0),
            );
        }
        // A slower link takes the frame if it would deliver it before the best link had sent all
        // waiting frames.
        let limit = self.links[best?.0 as usize]
            .estimator
            .estimate(channel.log.waiting() * cost(len), now)?;
        let will_do = |&(key, takes): &_| takes <= limit && self.links[key as usize].wants_frames();
        let (last, count) = channel.burst;
        let goes_on = |&&key: &&u32| {
            key == last
                && count < BURST_FRAMES
                && len >= BURST_FRAME_BYTES
                && self.links[key as usize].estimator.bytes_in(BURST_TIME)
                    >= (BURST_FRAMES * len) as u64
        };
        let same = usable.iter().find(goes_on).and_then(estimate).filter(will_do);
        let fastest = || {
            usable.iter().filter_map(estimate).filter(will_do).min_by(|a, b| a.1.total_cmp(&b.1))
        };
        let best = same.or_else(fastest)?.0;
        for &key in usable.iter().filter(|&&key| key != best || len < TIMED_BYTES) {
            let link = &mut self.links[key as usize];
            link.wants_filler |= link.estimator.is_stale(FILLER.len() as u64, now);
        }
        self.channels[peer as usize].burst = (best, if same.is_some() { count + 1 } else { 1 });
        Some(best)
    }

    /// An acknowledgement or a filler.
    #[inline]
    fn next_ack_or_filler(&mut self, peer: ChannelId) -> Option<Outgoing> {
        let channel = &self.channels[peer as usize];
        let mut needs_ack = channel.arrivals.needs_ack(self.window);
        for &key in &channel.links {
            let link = &mut self.links[key as usize];
            if (std::mem::take(&mut needs_ack) || link.ack_due != AckDue::Nothing)
                && !link.ack_in_rail
            {
                link.ack_in_rail = true;
                let asks = std::mem::take(&mut link.ack_due) == AckDue::Ping;
                return Some(unnumbered_frame(link, Kind::Ack, asks, &[]));
            }
            if std::mem::take(&mut link.wants_filler) {
                link.estimator.on_send(None, cost(FILLER.len()), Some((self.clock)()));
                return Some(unnumbered_frame(link, Kind::Filler, true, &FILLER));
            }
        }
        None
    }

    /// A rail has finished with a frame.
    #[inline]
    pub fn sent(&mut self, id: LinkId, header: &Header) {
        let link = &mut self.links[LinkIds::key(id)];
        let peer = link.channel;
        if header.kind == Kind::Ack as u8 {
            link.ack_in_rail = false;
            self.list(peer);
        } else if header.kind != Kind::Filler as u8 {
            let channel = &mut self.channels[peer as usize];
            link.unsent -= u64::from(header.len);
            channel.log.sent(header.number, link.info.lossless, &mut self.memory);
            if channel.usable > 1 && channel.log.waiting() > 0 {
                self.list(peer);
            }
        }
    }
}

fn unnumbered_frame(link: &Link, kind: Kind, asks: bool, payload: &'static [u8]) -> Outgoing {
    let header = Header {
        kind: kind as u8,
        flags: if asks { Header::ACK_NOW } else { 0 },
        len: payload.len() as u32,
        sequence: link.seen,
        ..Header::default()
    };
    (link.info.rail, Transfer { link: link.id, header, memory: Span::of(payload) }, None)
}
