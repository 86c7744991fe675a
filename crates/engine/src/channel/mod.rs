//! A reliable, flow-controlled stream of frames to each peer, whatever links carry it.

mod gauge;
mod inbox;
mod link;
mod links;
mod log;
mod monitor;
mod outbound;
mod watchdog;

pub use link::{Ids, Landing, LinkState, Way};
pub use log::{Replay, Source};
pub use monitor::LinkTimeouts;

use crate::Event;
use crate::job::JobId;
use crate::limits::{Limits, MAX_OFFERS, cost};
use allrail_rail::LinkId;
use allrail_types::{Error, ErrorKind, Member};
use allrail_wire::{Header, Kind, widen};
use inbox::Inbox;
use link::{Due, Link};
use log::{Log, Memory};
use slab::Slab;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::time::Duration;

/// Names a stream of frames to one member. A member's own number is its main channel. It also has
/// one for each rail, for messages that are pinned to it.
pub type ChannelId = u32;

#[derive(Default)]
struct Channel {
    /// Places in the table of links, best first.
    links: SmallVec<[u32; 4]>,
    /// How many of those carry frames: the proven ones of the lowest tier.
    usable: usize,
    /// Whether it has lost a link or has none that works, and nothing has got through since.
    troubled: bool,
    /// Whether it is to have a link though no frame waits for one.
    wanted: bool,
    /// Whether it has had or wanted a link.
    opened: bool,
    /// Whether the peer has left, so that nothing is kept for it.
    closed: bool,
    /// Whether it is in a list of channels to look at.
    listed: bool,
    own: bool,
    log: Log,
    spent: u64,
    refunded: u64,
    offers: u32,
    inbox: Inbox,
}

pub struct Channels {
    channels: Vec<Channel>,
    links: Slab<Link>,
    ids: Ids,
    /// The channels that may have something to send: to others, and to this member itself.
    listed: [VecDeque<ChannelId>; 2],
    /// Every channel to another member that has been opened.
    opened: Vec<monitor::Monitor>,
    /// The time for which the links have been watched.
    watched: Duration,
    /// By rail, its place in this member's order of preference.
    preference: Vec<usize>,
    members: u32,
    epoch: u16,
    /// By rail, the payload bytes that were sent and received.
    pub totals: Vec<[u64; 2]>,
    window: u64,
    replay_limit: isize,
    clock: fn() -> Duration,
    pub memory: Memory,
    pub events: VecDeque<Event>,
}

impl Channels {
    /// The member's channels to itself have a link from the start, on one more rail than there is.
    pub fn new(me: Member, members: u32, rails: usize, clock: fn() -> Duration) -> Self {
        let mut this = Self {
            channels: (0..members * (1 + rails as u32)).map(|_| Channel::default()).collect(),
            links: Slab::new(),
            ids: Ids::default(),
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
            memory: Memory::default(),
            events: VecDeque::new(),
        };
        for id in this.all().skip(me as usize).step_by(members as usize) {
            this.channels[id as usize] = Channel { own: true, opened: true, ..Channel::default() };
            this.link_up(id, Way { rail: rails, lossless: true, ..Way::default() });
        }
        this
    }

    pub fn configure(&mut self, epoch: u32, limits: Limits) {
        (self.epoch, self.window) = (epoch as u16, limits.window_bytes);
        // Copies from the epoch before may still be held.
        let before = std::mem::replace(&mut self.replay_limit, limits.replay_bytes as isize);
        self.memory.replay_bytes += self.replay_limit - before;
        self.memory.pool.limit_bytes = limits.pool_bytes;
    }

    /// From now on the frames of any other epoch are dropped, offers among them.
    pub fn enter(&mut self, epoch: u32) {
        self.epoch = epoch as u16;
        self.channels.iter_mut().for_each(|channel| channel.offers = 0);
    }

    /// Starts the channels to a seat anew, if they were closed.
    pub fn reopen(&mut self, seat: Member) {
        for id in self.all().skip(seat as usize).step_by(self.members as usize) {
            let channel = &mut self.channels[id as usize];
            if channel.closed {
                *channel = Channel { listed: channel.listed, ..Channel::default() };
                self.opened.retain(|monitor| monitor.channel != id);
            }
        }
    }

    pub fn all(&self) -> std::ops::Range<ChannelId> {
        0..self.channels.len() as ChannelId
    }

    pub fn id(&self, member: Member, rail: Option<usize>) -> ChannelId {
        member + self.members * rail.map_or(0, |rail| rail as u32 + 1)
    }

    #[inline]
    pub fn member(&self, channel: ChannelId) -> Member {
        channel % self.members
    }

    /// The rail that a channel is pinned to.
    pub fn rail(&self, channel: ChannelId) -> Option<usize> {
        (channel / self.members).checked_sub(1).map(|rail| rail as usize)
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.memory.returned.is_empty() || self.listed.iter().any(|peers| !peers.is_empty())
    }

    /// Takes the credit for sending `len` bytes unasked, if there is enough.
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
        let (kind, len, epoch) = (kind as u8, len as u32, self.epoch);
        channel.log.push(Header { kind, len, flags, epoch, ..header }, source);
        if channel.closed {
            return channel.log.abandon(&mut self.memory);
        }
        if !channel.opened {
            self.open(peer);
            self.events.push_back(Event::NeedLink(peer));
        }
        self.list(peer);
    }

    #[inline]
    fn list(&mut self, peer: ChannelId) {
        let channel = &mut self.channels[peer as usize];
        if !std::mem::replace(&mut channel.listed, true) {
            self.listed[usize::from(channel.own)].push_back(peer);
        }
    }

    /// Does what concerns only the link of a whole frame, and returns its channel and rail.
    #[inline]
    pub fn hear(&mut self, id: LinkId, header: &Header) -> (ChannelId, usize) {
        let rail = self.link(id).way.rail;
        self.totals[rail][1] += u64::from(header.len);
        let link = self.link(id);
        let (peer, asks) = (link.channel, header.flags & Header::ACK_NOW != 0);
        link.watchdog.heard = true;
        if asks {
            link.owe(if header.kind == Kind::Filler as u8 { Due::Ack } else { Due::News });
        }
        if header.kind != Kind::Ack as u8 {
            link.seen = link.seen.wrapping_add(1);
        } else {
            let (link, log) =
                (&mut self.links[Ids::place(id)], &mut self.channels[peer as usize].log);
            while link.gauge.is_short_of(header.sequence) {
                link.gauge
                    .arrive(self.clock)
                    .into_iter()
                    .for_each(|number| log.delivered(number, &mut self.memory));
            }
        }
        if !self.link(id).proven {
            self.prove(id);
        }
        // Frames may have waited for room on a link.
        if asks || self.channels[peer as usize].log.peek().is_some() {
            self.list(peer);
        }
        (peer, rail)
    }

    /// Whether a frame that is on its way is one that the engine has yet to see.
    #[inline]
    pub fn is_new(&self, peer: ChannelId, header: &Header) -> bool {
        header.epoch == self.epoch && self.channels[peer as usize].inbox.is_new(header)
    }

    /// Does a whole frame's accounting. Returns its kind if it is still to be acted on. The engine
    /// must [`consume`](Self::consume) such a frame in the end.
    #[inline]
    pub fn admit(
        &mut self,
        peer: ChannelId,
        header: &Header,
    ) -> Result<Option<Kind>, &'static str> {
        let channel = &mut self.channels[peer as usize];
        let kind = header.kind().ok_or("a frame of an unknown kind")?;
        channel.log.acknowledge(header.ack, &mut self.memory)?;
        for &place in &channel.links {
            let gauge = &mut self.links[place as usize].gauge;
            while gauge.is_behind(channel.log.acked) {
                gauge.arrive(self.clock);
            }
        }
        channel.refunded = channel.refunded.max(widen(header.credit, channel.refunded));
        if channel.refunded > channel.spent {
            channel.refunded = channel.spent;
            return Err("credit that it was never owed");
        }
        let new = !matches!(kind, Kind::Ack | Kind::Filler) && channel.inbox.is_new(header);
        if new {
            channel.inbox.accept(header)?;
            match kind {
                Kind::Eager => channel.inbox.charge(cost(header.len as usize), self.window)?,
                Kind::Offer => channel.inbox.count_offer()?,
                Kind::Ready => channel.offers = channel.offers.saturating_sub(1),
                _ => {}
            }
        }
        if channel.inbox.owes_ack(self.window) {
            self.list(peer);
        }
        if new && header.epoch != self.epoch {
            self.consume(peer, header);
            return Ok(None);
        }
        Ok(new.then_some(kind))
    }

    /// An admitted frame no longer takes any room.
    #[inline]
    pub fn consume(&mut self, peer: ChannelId, header: &Header) {
        let inbox = &mut self.channels[peer as usize].inbox;
        match header.kind() {
            Some(Kind::Eager) => inbox.free(cost(header.len as usize)),
            Some(Kind::Offer) => inbox.settle_offer(),
            _ => {}
        }
        if inbox.owes_ack(self.window) {
            self.list(peer);
        }
    }

    pub fn withdraw(&mut self, job: JobId) {
        self.channels.iter_mut().for_each(|channel| channel.log.withdraw(job, &mut self.memory));
    }

    pub fn acknowledge_all(&mut self) {
        for index in 0..self.opened.len() {
            let peer = self.opened[index].channel;
            let channel = &self.channels[peer as usize];
            // A lossless link keeps no copies that an acknowledgement could free.
            let lossy = |&place: &u32| !self.links[place as usize].way.lossless;
            if channel.inbox.has_news() && channel.links.iter().any(lossy) {
                self.owe(peer, Due::News);
            }
        }
    }

    /// Owes the peer something on each link.
    fn owe(&mut self, peer: ChannelId, due: Due) {
        self.channels[peer as usize]
            .links
            .iter()
            .for_each(|&place| self.links[place as usize].owe(due));
        self.list(peer);
    }

    /// Asks for the acknowledgements that are missing, and returns the members that owe them.
    pub fn drain(&mut self) -> Vec<Member> {
        let owing: Vec<_> = self
            .all()
            .filter(|&peer| !self.channels[peer as usize].log.is_acknowledged())
            .collect();
        owing.iter().for_each(|&peer| self.owe(peer, Due::Question));
        let members: std::collections::BTreeSet<_> =
            owing.into_iter().map(|peer| self.member(peer)).collect();
        members.into_iter().collect()
    }

    /// The members to which frames are on their way, or wait to go.
    pub fn sending_to(&self) -> std::collections::BTreeSet<Member> {
        let channels = self.opened.iter().map(|monitor| monitor.channel);
        let busy = channels.filter(|&peer| !self.channels[peer as usize].log.is_empty());
        busy.map(|peer| self.member(peer)).collect()
    }

    /// Counts an offer against the quota, unless it is used up.
    pub fn offer(&mut self, peer: ChannelId) -> Result<(), Error> {
        let (offers, peer) = (&mut self.channels[peer as usize].offers, peer % self.members);
        if *offers == MAX_OFFERS {
            let message =
                format!("more than {MAX_OFFERS} pieces wait for rank {peer} to receive them");
            return Err(Error::blaming(ErrorKind::Limit, &[peer], message));
        }
        *offers += 1;
        Ok(())
    }
}
