//! Long payloads that a rail is still receiving.

use crate::{Buffer, ChannelId, Channels, Landing, LinkEvent, Reason};
use allrail_rail::LinkId;
use allrail_wire::{Header, Kind};

impl Channels {
    /// The rail has begun to read a payload on `link`.
    #[inline]
    pub fn begin_landing(&mut self, link: LinkId, landing: Landing) {
        self.link(link).landings.push_back(landing);
    }

    /// Removes and returns the oldest unfinished payload of `link`, which has now fully arrived.
    #[inline]
    pub fn end_landing(&mut self, link: LinkId) -> Option<Landing> {
        self.link(link).landings.pop_front()
    }

    /// Finds a link that is already receiving this frame straight into a call's buffer. Also
    /// returns the frame's index among that link's unfinished payloads.
    #[inline]
    pub fn rival(&self, peer: ChannelId, header: &Header) -> Option<(LinkId, usize)> {
        let piece = header.kind == Kind::Eager as u8 || header.kind == Kind::Rendezvous as u8;
        let mut links = self.links_in(peer);
        links.find_map(|link| Some((link.id, link.landing_of(header.number).filter(|_| piece)?)))
    }

    /// Holds a replayed frame until the link that [`rival`](Self::rival) found is fenced. The
    /// sender has stopped using that link, but its rail may still write to the call's buffer.
    pub fn park(&mut self, (rival, index): (LinkId, usize), header: Header, payload: Buffer) {
        if let Landing::Direct { parked, .. } = &mut self.link(rival).landings[index] {
            *parked = Some((header, payload));
        }
        self.raise(LinkEvent::Fence(rival, Reason::Left));
    }
}
