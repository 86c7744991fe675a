//! A reliable, flow-controlled stream of frames to each peer, whatever links carry it.
//!
//! Channels handle credit, acknowledgements, replay and striping, and detect silent links. They do not
//! interpret frames, and have no sockets, threads or clock of their own. The engine drives them.
#![allow(unsafe_code)]

mod arrivals;
mod direct;
mod estimator;
mod event;
mod ids;
mod incoming_payloads;
mod limits;
mod link;
mod links;
mod log;
mod monitor;
mod outbound;
mod pool;
mod relay;
mod watchdog;

pub use event::{FenceReason, LinkEvent};
pub use ids::{BufferOwner, CallId, ChannelId};
pub use limits::{Limits, MAX_REQUESTS_TO_SEND, cost};
pub use link::{IncomingPayload, LinkInfo, LinkState};
pub use links::LostLink;
pub use log::{Replay, Source};
pub use monitor::LinkTimeouts;
pub use outbound::Outgoing;
pub use pool::{Buffer, Pool};
pub use relay::{Relays, is_leg};

use allrail_rail::LinkId;
use allrail_types::Member;
use allrail_wire::{Header, Kind, widen};
use arrivals::Arrivals;
use ids::LinkIds;
use link::{AckDue, Link};
use log::{SendLog, SendMemory};
use slab::Slab;
use smallvec::SmallVec;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

#[derive(Default)]
struct Channel {
    /// Keys in the table of links, best first.
    links: SmallVec<[u32; 4]>,
    /// How many of those links carry frames: the confirmed ones of the lowest tier.
    usable: usize,
    /// The one link in use and its rail, if that link is lossless and leads to another member.
    direct_link: Option<(usize, LinkId)>,
    /// Whether the channel has lost a link or has none that works, and nothing has got through since.
    is_stalled: bool,
    /// Whether the channel should get a link even though no frame waits for one.
    wanted: bool,
    /// Whether the channel has ever had or wanted a link.
    opened: bool,
    /// Whether the peer has left. No frames are kept for such a peer.
    closed: bool,
    /// Whether the channel is in `Channels::listed`.
    listed: bool,
    /// Whether the channel leads to this member itself.
    is_loopback: bool,
    /// The striped link that got the last long frame, and how many it has got in a row.
    burst: (u32, usize),
    log: SendLog,
    /// Totals of credit: spent on eager frames, and returned by the peer.
    spent: u64,
    refunded: u64,
    requests_to_send: u32,
    arrivals: Arrivals,
}

/// What [`Channels::watch`] remembers of one channel between ticks.
#[derive(Default)]
struct WatchState {
    channel: ChannelId,
    frames: u64,
    acked: u64,
    watch_for: Duration,
    /// How long the channel has been stalled.
    stalled: Duration,
}

/// One member's channels, and the links that carry them.
pub struct Channels {
    channels: Vec<Channel>,
    links: Slab<Link>,
    ids: LinkIds,
    /// The channels that may have something to send: first those to peers, then the loopback ones.
    listed: [VecDeque<ChannelId>; 2],
    /// Every channel to a peer that has been opened.
    opened: Vec<WatchState>,
    /// The total time that [`watch`](Self::watch) has counted.
    watched: Duration,
    /// By rail, its position in this member's order of preference.
    preference: Vec<usize>,
    members: u32,
    epoch: u16,
    /// By rail, the payload bytes that were sent and received.
    totals: Vec<[u64; 2]>,
    window: u64,
    replay_limit: isize,
    clock: fn() -> Duration,
    memory: SendMemory,
    events: VecDeque<LinkEvent>,
}

impl Channels {
    /// Creates the channels of member `me`. Its loopback channels get a link at once, on an extra
    /// rail numbered `rails`.
    pub fn new(me: Member, members: u32, rails: usize, clock: fn() -> Duration) -> Self {
        let mut this = Self {
            channels: (0..members * (1 + rails as u32)).map(|_| Channel::default()).collect(),
            links: Slab::new(),
            ids: LinkIds::default(),
            listed: Default::default(),
            opened: Vec::new(),
            watched: Duration::ZERO,
            preference: (0..=rails).collect(),
            members,
            epoch: 0,
            totals: vec![[0; 2]; rails + 1],
            window: 0,
            replay_limit: 0,
            clock,
            memory: SendMemory::default(),
            events: VecDeque::new(),
        };
        for id in this.all().skip(me as usize).step_by(members as usize) {
            this.channels[id as usize] =
                Channel { is_loopback: true, opened: true, ..Channel::default() };
            this.link_up(id, LinkInfo { rail: rails, lossless: true, ..LinkInfo::default() });
        }
        this
    }

    /// Sets the epoch and the bounds on memory.
    pub fn configure(&mut self, epoch: u32, limits: Limits) {
        self.epoch = epoch as u16;
        self.window = limits.window_bytes;
        // Copies from the epoch before may still be held.
        let before = std::mem::replace(&mut self.replay_limit, limits.replay_bytes as isize);
        self.memory.replay_bytes += self.replay_limit - before;
        self.memory.pool.limit_bytes = limits.pool_bytes;
    }

    /// Enters `epoch`. Frames of any other epoch are then dropped, including requests to send.
    pub fn enter(&mut self, epoch: u32) {
        self.epoch = epoch as u16;
        self.channels.iter_mut().for_each(|channel| channel.requests_to_send = 0);
    }

    /// Resets the closed channels to a seat, for the seat's next member.
    pub fn reopen(&mut self, seat: Member) {
        for id in self.all().skip(seat as usize).step_by(self.members as usize) {
            let channel = &mut self.channels[id as usize];
            if channel.closed {
                *channel = Channel { listed: channel.listed, ..Channel::default() };
                self.opened.retain(|state| state.channel != id);
            }
        }
    }

    /// Every channel.
    pub fn all(&self) -> std::ops::Range<ChannelId> {
        0..self.channels.len() as ChannelId
    }

    /// The channel to `member`: its main one, or that for messages pinned to `rail`.
    pub fn id(&self, member: Member, rail: Option<usize>) -> ChannelId {
        member + self.members * rail.map_or(0, |rail| rail as u32 + 1)
    }

    /// The member at a channel's far end.
    #[inline]
    pub fn member(&self, channel: ChannelId) -> Member {
        channel % self.members
    }

    /// The rail that a channel is pinned to.
    pub fn rail(&self, channel: ChannelId) -> Option<usize> {
        (channel / self.members).checked_sub(1).map(|rail| rail as usize)
    }

    /// Whether there may be a frame to send or memory to give back.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.memory.returned.is_empty() || self.listed.iter().any(|peers| !peers.is_empty())
    }

    /// The buffers that are free for reuse.
    #[inline]
    pub fn pool(&mut self) -> &mut Pool {
        &mut self.memory.pool
    }

    /// Copies `bytes` into a buffer from the pool, to be sent as a payload.
    #[inline]
    pub fn copy_payload(&mut self, bytes: &[u8]) -> Source {
        self.memory.copy_payload(bytes)
    }

    /// The next call buffer that no frame refers to any more, and whether its transfer completed. A
    /// transfer is incomplete if its link went down while the payload was being received.
    #[inline]
    pub fn next_returned(&mut self) -> Option<(BufferOwner, bool)> {
        self.memory.returned.pop_front()
    }

    /// The oldest event that has not been taken.
    #[inline]
    pub fn next_event(&mut self) -> Option<LinkEvent> {
        self.events.pop_front()
    }

    /// Queues an event.
    pub fn raise(&mut self, event: LinkEvent) {
        self.events.push_back(event);
    }

    /// By rail, the payload bytes that were sent and received.
    pub fn totals(&self) -> &[[u64; 2]] {
        &self.totals
    }

    /// Counts a payload that goes out on `rail`.
    #[inline]
    pub fn count_sent(&mut self, rail: usize, bytes: u32) {
        self.totals[rail][0] += u64::from(bytes);
    }

    /// Counts a payload that has come on `rail` to be relayed.
    pub fn count_relayed(&mut self, rail: usize, bytes: u32) {
        self.totals[rail][1] += u64::from(bytes);
    }

    /// Spends the credit for an eager frame of `len` bytes. Returns false if there is too little.
    #[inline]
    pub fn spend(&mut self, peer: ChannelId, len: usize) -> bool {
        let channel = &mut self.channels[peer as usize];
        let enough = channel.spent + cost(len) - channel.refunded <= self.window;
        if enough {
            channel.spent += cost(len);
        }
        enough
    }

    /// Queues a frame.
    #[inline]
    pub fn send(&mut self, peer: ChannelId, kind: Kind, header: Header, source: Source) {
        let channel = &mut self.channels[peer as usize];
        let len = match &source {
            Source::Piece { span, .. } => span.len(),
            Source::Copy(buffer) => buffer.span().len(),
            Source::None => 0,
        };
        let flags = header.flags & !Header::ACK_NOW;
        let kind = kind as u8;
        let len = len as u32;
        let epoch = self.epoch;
        channel.log.push(Header { kind, len, flags, epoch, ..header }, source);
        if channel.closed {
            return channel.log.abandon(&mut self.memory);
        }
        if !channel.opened {
            self.open(peer);
            self.events.push_back(LinkEvent::NeedLink(peer));
        }
        self.list(peer);
    }

    #[inline]
    fn list(&mut self, peer: ChannelId) {
        let channel = &mut self.channels[peer as usize];
        if !std::mem::replace(&mut channel.listed, true) {
            self.listed[usize::from(channel.is_loopback)].push_back(peer);
        }
    }

    /// Updates a link's state for a frame that has fully arrived on it. Returns the link's channel
    /// and rail.
    #[inline]
    pub fn on_frame(&mut self, id: LinkId, header: &Header) -> (ChannelId, usize) {
        let rail = self.link(id).info.rail;
        self.totals[rail][1] += u64::from(header.len);
        let link = self.link(id);
        let peer = link.channel;
        let asks = header.flags & Header::ACK_NOW != 0;
        link.watchdog.heard = true;
        if asks {
            let is_filler = header.kind == Kind::Filler as u8;
            link.schedule_ack(if is_filler { AckDue::Standalone } else { AckDue::Piggyback });
        }
        if header.kind != Kind::Ack as u8 {
            link.seen = link.seen.wrapping_add(1);
        } else {
            let link = &mut self.links[LinkIds::key(id)];
            let log = &mut self.channels[peer as usize].log;
            while link.estimator.oldest_is_among(header.sequence) {
                if let Some(number) = link.estimator.on_delivery(self.clock) {
                    log.delivered(number, &mut self.memory);
                }
            }
        }
        if !self.link(id).confirmed {
            self.confirm(id);
        }
        // Frames may have waited for room on a link.
        if asks || self.channels[peer as usize].log.peek().is_some() {
            self.list(peer);
        }
        (peer, rail)
    }

    /// Whether an arriving frame is of this epoch, and is not a duplicate.
    #[inline]
    pub fn is_new(&self, peer: ChannelId, header: &Header) -> bool {
        header.epoch == self.epoch && self.channels[peer as usize].arrivals.is_new(header)
    }

    /// Takes only the acknowledgement from a header, ahead of [`admit`](Self::admit), which also reports
    /// a wrong one. Returns whether a call has a buffer to get back.
    pub fn take_acknowledgement(&mut self, peer: ChannelId, header: &Header) -> bool {
        let _ = self.channels[peer as usize].log.acknowledge(header.ack, &mut self.memory);
        !self.memory.returned.is_empty()
    }

    /// Does the channel's accounting for a frame that has fully arrived. Returns its kind if the
    /// engine must act on it, and the engine must then [`consume`](Self::consume) it eventually.
    #[inline]
    pub fn admit(
        &mut self,
        peer: ChannelId,
        header: &Header,
    ) -> Result<Option<Kind>, &'static str> {
        let channel = &mut self.channels[peer as usize];
        let kind = header.kind().ok_or("a frame of an unknown kind")?;
        channel.log.acknowledge(header.ack, &mut self.memory)?;
        for &key in &channel.links {
            let estimator = &mut self.links[key as usize].estimator;
            while estimator.oldest_is_below(channel.log.acked) {
                estimator.on_delivery(self.clock);
            }
        }
        channel.refunded = channel.refunded.max(widen(header.credit, channel.refunded));
        if channel.refunded > channel.spent {
            channel.refunded = channel.spent;
            return Err("credit that it was never owed");
        }
        let new = !matches!(kind, Kind::Ack | Kind::Filler) && channel.arrivals.is_new(header);
        if new {
            channel.arrivals.accept(header)?;
            match kind {
                Kind::Eager | Kind::ShortMessage => {
                    channel.arrivals.charge(cost(header.len as usize), self.window)?
                }
                Kind::RequestToSend => channel.arrivals.count_request_to_send()?,
                Kind::ClearToSend => {
                    channel.requests_to_send = channel.requests_to_send.saturating_sub(1)
                }
                _ => {}
            }
        }
        if channel.arrivals.needs_ack(self.window) {
            self.list(peer);
        }
        if new && header.epoch != self.epoch {
            self.consume(peer, header);
            return Ok(None);
        }
        Ok(new.then_some(kind))
    }

    /// Frees the credit, or the place in the quota of requests to send, that an admitted frame held.
    #[inline]
    pub fn consume(&mut self, peer: ChannelId, header: &Header) {
        let arrivals = &mut self.channels[peer as usize].arrivals;
        match header.kind() {
            Some(Kind::Eager | Kind::ShortMessage) => arrivals.free(cost(header.len as usize)),
            Some(Kind::RequestToSend) => arrivals.settle_request_to_send(),
            _ => {}
        }
        if arrivals.needs_ack(self.window) {
            self.list(peer);
        }
    }

    /// Gives the buffers of `call` back as early as possible, by copying the frames that refer to them.
    pub fn withdraw(&mut self, call: CallId) {
        self.channels.iter_mut().for_each(|channel| channel.log.withdraw(call, &mut self.memory));
    }

    /// Sends the acknowledgements that were waiting to be piggybacked on other frames.
    pub fn acknowledge_all(&mut self) {
        for index in 0..self.opened.len() {
            let peer = self.opened[index].channel;
            let channel = &self.channels[peer as usize];
            // A lossless link keeps no copies that an acknowledgement could free.
            let lossy = |&key: &u32| !self.links[key as usize].info.lossless;
            if channel.arrivals.has_unreported() && channel.links.iter().any(lossy) {
                self.schedule_ack(peer, AckDue::Piggyback);
            }
        }
    }

    /// Schedules an acknowledgement on each of the channel's links.
    fn schedule_ack(&mut self, peer: ChannelId, ack_due: AckDue) {
        for &key in &self.channels[peer as usize].links {
            self.links[key as usize].schedule_ack(ack_due);
        }
        self.list(peer);
    }

    /// Asks for the acknowledgements that are missing, and returns the members that owe them.
    pub fn drain(&mut self) -> Vec<Member> {
        let owing: Vec<_> = self
            .all()
            .filter(|&peer| !self.channels[peer as usize].log.is_acknowledged())
            .collect();
        owing.iter().for_each(|&peer| self.schedule_ack(peer, AckDue::Ping));
        let members: BTreeSet<_> = owing.into_iter().map(|peer| self.member(peer)).collect();
        members.into_iter().collect()
    }

    /// The members for which frames are queued or in flight.
    pub fn sending_to(&self) -> BTreeSet<Member> {
        let channels = self.opened.iter().map(|state| state.channel);
        let busy = channels.filter(|&peer| !self.channels[peer as usize].log.is_empty());
        busy.map(|peer| self.member(peer)).collect()
    }

    /// Counts a request to send against the quota. Returns false if the quota is used up.
    pub fn request_to_send(&mut self, peer: ChannelId) -> bool {
        let requests_to_send = &mut self.channels[peer as usize].requests_to_send;
        if *requests_to_send == MAX_REQUESTS_TO_SEND {
            return false;
        }
        *requests_to_send += 1;
        true
    }
}
