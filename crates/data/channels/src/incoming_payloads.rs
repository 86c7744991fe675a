//! Long payloads that a rail is still receiving.

use crate::{Buffer, ChannelId, Channels, FenceReason, IncomingPayload, LinkEvent};
use allrail_rail::LinkId;
use allrail_wire::{Header, Kind};

impl Channels {
    /// The rail has begun to read a payload on `link`.
    #[inline]
    pub fn begin_payload(&mut self, link: LinkId, incoming: IncomingPayload) {
        self.link(link).incoming_payloads.push_back(incoming);
    }

    /// Removes and returns the oldest unfinished payload of `link`, which has now fully arrived.
    #[inline]
    pub fn end_payload(&mut self, link: LinkId) -> Option<IncomingPayload> {
        self.link(link).incoming_payloads.pop_front()
    }

    /// Finds a link that is already receiving this frame straight into a call's buffer. Also
    /// returns the frame's index among that link's unfinished payloads.
    #[inline]
    pub fn link_receiving(&self, peer: ChannelId, header: &Header) -> Option<(LinkId, usize)> {
        let piece = header.kind == Kind::Eager as u8 || header.kind == Kind::Rendezvous as u8;
        let mut links = self.links_in(peer);
        links.find_map(|link| {
            Some((link.id, link.direct_payload_index(header.number).filter(|_| piece)?))
        })
    }

    /// Holds a replayed frame until the link that [`link_receiving`](Self::link_receiving) found is
    /// fenced. The sender has stopped using that link, but its rail may still write to the call's
    /// buffer.
    pub fn park(&mut self, (link, index): (LinkId, usize), header: Header, payload: Buffer) {
        if let IncomingPayload::Direct { parked, .. } =
            &mut self.link(link).incoming_payloads[index]
        {
            *parked = Some((header, payload));
        }
        self.raise(LinkEvent::Fence(link, FenceReason::Left));
    }
}
