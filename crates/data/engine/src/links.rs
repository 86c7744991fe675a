//! The engine's links: how the driver adds and watches them, and what the rails report about them.

use crate::Engine;
use crate::call::MAX_LANES;
use allrail_channels::{
    Buffer, ChannelId, FenceReason, IncomingPayload, LinkEvent, LinkInfo, LinkState, LinkTimeouts,
    LostLink, is_leg,
};
use allrail_executor::{Phase, StepRef};
use allrail_rail::{Health, LinkId, Sink, Span, Transfer};
use allrail_types::Member;
use allrail_wire::Header;
use std::io;
use std::time::Duration;

/// The round trip that a call's usual lanes can fill on a fast link.
const LAN_ROUND_TRIP_US: u128 = 500;

impl<T> Engine<T> {
    /// The channel to `member`: its main one, or that for messages pinned to `rail`.
    pub fn channel(&self, member: Member, rail: Option<usize>) -> ChannelId {
        self.channels.id(member, rail)
    }

    /// The inverse of [`channel`](Self::channel).
    pub fn peer_and_rail(&self, channel: ChannelId) -> (Member, Option<usize>) {
        (self.channels.member(channel), self.channels.rail(channel))
    }

    /// Whether a channel is open. A closed one needs no links.
    pub fn is_open(&self, channel: ChannelId) -> bool {
        !self.channels.is_closed(channel)
    }

    /// Every link with its rail, and its peer unless this member only relays it.
    pub fn links(&self) -> impl Iterator<Item = (LinkId, usize, Option<Member>)> {
        let own = self.channels.all_links();
        own.map(|(id, channel, rail)| (id, rail, Some(self.channels.member(channel))))
            .chain(self.relays.legs().map(|(id, rail)| (id, rail, None)))
    }

    /// A channel's links and their states, best first.
    pub fn links_of(
        &self,
        channel: ChannelId,
    ) -> impl Iterator<Item = (LinkId, LinkInfo, LinkState)> {
        self.channels.links_of(channel)
    }

    /// The rail of a link, unless that link is gone.
    pub fn rail_of(&mut self, link: LinkId) -> Option<usize> {
        if is_leg(link) {
            return self.relays.rail_of(link);
        }
        self.channels.rail_of(link)
    }

    /// How many rails have a link.
    pub fn rails_in_use(&self) -> usize {
        self.links().fold(0u64, |used, (_, rail, _)| used | 1 << rail).count_ones() as usize
    }

    /// Adds a link to an open channel, and returns the id under which to attach it to its rail. The
    /// link carries no frame until the peer has answered on it, since the peer may have abandoned it.
    /// Only then does it replace an older link on its path.
    pub fn link_up(&mut self, channel: ChannelId, info: LinkInfo) -> LinkId {
        self.channels.link_up(channel, info)
    }

    /// Marks `channel` as needing a link until it has one, even though no frame waits.
    pub fn want_link(&mut self, channel: ChannelId) {
        self.channels.want(channel);
    }

    /// Handles the peer's report that it cannot get through on the links of `channel` up to this
    /// `generation`. Those links count as silent unless something arrives on them soon.
    pub fn doubt_links(&mut self, channel: ChannelId, generation: u64) {
        self.channels.doubt_up_to(channel, generation);
    }

    /// Whether `channel` has lost a link or has none that works, and nothing has got through since.
    pub fn is_stalled(&self, channel: ChannelId) -> bool {
        self.channels.is_stalled(channel)
    }

    /// The links to [`observe`](Self::observe) before the next `watch_links`, each with its rail.
    pub fn links_to_check(&self) -> Vec<(usize, LinkId)> {
        self.channels.links_to_check()
    }

    /// Records a link's health, as its rail reports it. Call this first when the link is attached.
    pub fn observe(&mut self, link: LinkId, health: Health) {
        let distance = 1 + health.round_trip.as_micros() / LAN_ROUND_TRIP_US;
        self.distance = self.distance.max(distance.min(MAX_LANES as u128) as usize);
        self.channels.observe(link, health);
    }

    /// A number that changes whenever payload moves, whether this member's own or relayed.
    pub fn activity(&self) -> u64 {
        self.channels.totals().iter().flatten().sum::<u64>() + self.partial_reads
    }

    /// Adds the two legs of a relayed link, on these rails. Frames that arrive on one go out on the
    /// other.
    pub fn splice(&mut self, rails: [usize; 2]) -> [LinkId; 2] {
        self.relays.splice(rails)
    }

    /// Sets the order of rails, best first. Small frames take the first that is not slow.
    pub fn prefer(&mut self, rails: &[usize]) {
        self.channels.prefer(rails);
    }

    /// Advances the links' watchdogs by `elapsed`. Returns whether any link still needs watching.
    pub fn watch_links(&mut self, elapsed: Duration, timeouts: LinkTimeouts) -> bool {
        self.channels.watch(elapsed, timeouts)
    }

    /// The next frame to send, and the number of its rail. Each link must get its frames in this order.
    ///
    /// The frame's memory stays valid until the rail reports that it was sent, or that its link is
    /// down.
    #[inline]
    pub fn next_transfer(&mut self) -> Option<(usize, Transfer)> {
        let relayed = || self.relays.next_transfer().map(|(rail, transfer)| (rail, transfer, None));
        let (rail, transfer, call) = self.channels.next_transfer().or_else(relayed)?;
        self.channels.count_sent(rail, transfer.header.len);
        if let Some(call) = call {
            self.calls[call as usize].timing.count_traffic(rail, 0, transfer.header.len, self.now);
        }
        Some((rail, transfer))
    }

    /// Sends the acknowledgements that were waiting to be piggybacked on other frames.
    pub fn acknowledge_all(&mut self) {
        self.channels.acknowledge_all();
    }

    /// Handles a whole frame from `link`. If `payload` is in a buffer of the pool, `owned` is that
    /// buffer.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        owned: &mut Option<Buffer>,
    ) {
        let (peer, rail) = self.channels.on_frame(link, header);
        match self.channels.link_receiving(peer, header) {
            None => self.on_frame(peer, rail, header, payload, owned),
            Some(other_link) => {
                let copy = owned.take().unwrap_or_else(|| self.channels.pool().copy(payload));
                self.channels.park(other_link, *header, copy);
            }
        }
    }

    /// Handles a whole frame from `link`, whose payload is in a buffer of the pool.
    pub(crate) fn receive_buffer(&mut self, link: LinkId, header: &Header, buffer: Buffer) {
        if is_leg(link) {
            return self.relay(link, header, Some(buffer));
        }
        self.with_buffer(buffer, |this, payload, owned| this.receive(link, header, payload, owned))
    }

    /// Passes the bytes of `buffer` to `take`, and returns it to the pool unless `take` keeps it.
    pub(crate) fn with_buffer(
        &mut self,
        buffer: Buffer,
        take: impl FnOnce(&mut Self, &[u8], &mut Option<Buffer>),
    ) {
        let span = buffer.span();
        let mut owned = Some(buffer);
        // SAFETY: no rail has the buffer, and `take` at most moves it.
        take(self, unsafe { span.bytes() }, &mut owned);
        owned.into_iter().for_each(|buffer| self.channels.pool().give(buffer));
    }

    fn relay(&mut self, from: LinkId, header: &Header, payload: Option<Buffer>) {
        if let Some(rail) = self.relays.rail_of(from) {
            self.channels.count_relayed(rail, header.len);
        }
        if !self.relays.forward(from, header, payload) {
            self.close_leg(from);
            // Close the other leg too, so that no frame arrives after one that was dropped.
            self.relays.unsplice(from).into_iter().for_each(|other| self.close_leg(other));
        }
    }

    fn close_leg(&mut self, leg: LinkId) {
        self.channels.raise(LinkEvent::Fence(leg, FenceReason::Needless));
    }
}

impl<T> Sink for Engine<T> {
    #[inline]
    fn frame(&mut self, link: LinkId, header: &Header, payload: &[u8]) {
        if is_leg(link) {
            let copy = (!payload.is_empty()).then(|| self.channels.pool().copy(payload));
            return self.relay(link, header, copy);
        }
        self.receive(link, header, payload, &mut None);
        self.advance();
    }

    fn lent(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        is_intact: &dyn Fn() -> bool,
    ) {
        if let Some(mut task) = self.begin_frame(link, header, payload) {
            // SAFETY: the payload and the engine are borrowed throughout.
            unsafe { task.run() };
            self.finish_task(task, is_intact());
        }
        self.advance();
    }

    fn place(&mut self, link: LinkId, header: &Header) -> Span {
        let len = header.len as usize;
        if is_leg(link) {
            return self.relays.place(link, len, self.channels.pool());
        }
        self.claim(link, header).unwrap_or_else(|| {
            let buffer = self.channels.pool().take(len);
            let span = buffer.span();
            self.channels.begin_payload(link, IncomingPayload::Buffer(buffer));
            span
        })
    }

    fn claim(&mut self, link: LinkId, header: &Header) -> Option<Span> {
        self.heard(link);
        let peer = (!is_leg(link)).then(|| self.channels.channel_of(link))?;
        let free = self.channels.link_receiving(peer, header).is_none();
        let (step, span) = free.then(|| self.claim_destination(peer, header))??;
        let incoming =
            IncomingPayload::Direct { owner: step.into(), number: header.number, parked: None };
        self.channels.begin_payload(link, incoming);
        Some(span)
    }

    fn heard(&mut self, link: LinkId) {
        if !is_leg(link) {
            self.channels.on_partial_frame(link);
        }
        self.partial_reads += 1;
    }

    fn landed(&mut self, link: LinkId, header: &Header) {
        if is_leg(link) {
            let payload = self.relays.landed(link);
            return self.relay(link, header, payload);
        }
        match self.channels.end_payload(link) {
            Some(IncomingPayload::Direct { owner, .. }) => {
                let (peer, rail) = self.channels.on_frame(link, header);
                self.on_piece_written(peer, rail, header, owner.into());
            }
            Some(IncomingPayload::Buffer(buffer)) => self.receive_buffer(link, header, buffer),
            None => {}
        }
        self.advance();
    }

    #[inline]
    fn sent(&mut self, link: LinkId, header: &Header) {
        if is_leg(link) {
            self.relays.sent(link, header, self.channels.pool());
        } else {
            self.channels.sent(link, header);
        }
    }

    fn down(&mut self, id: LinkId, cause: io::Error) {
        if is_leg(id) {
            return self.relays.down(id).into_iter().for_each(|other| self.close_leg(other));
        }
        let LostLink { channel, info, in_use, has_carried_data, incoming_payloads } =
            self.channels.link_down(id);
        for incoming in incoming_payloads {
            let IncomingPayload::Direct { owner, parked, .. } = incoming else { continue };
            let step = StepRef::from(owner);
            *self.calls[step.call as usize].executor.phase(step) = Phase::Posted;
            if let Some((header, buffer)) = parked {
                self.with_buffer(buffer, |this, payload, owned| {
                    this.on_frame(channel, info.rail, &header, payload, owned)
                });
            }
        }
        match cause.kind() {
            io::ErrorKind::InvalidData => self.report_violation(channel, cause),
            _ => self.channels.raise(LinkEvent::LinkDown {
                channel,
                info,
                in_use,
                has_carried_data,
                cause: cause.to_string(),
            }),
        }
    }
}
