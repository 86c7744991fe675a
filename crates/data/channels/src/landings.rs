//! Long payloads that a rail is still reading into place.

use crate::{Buffer, ChannelId, Channels, Lender, LinkEvent, Reason};
use allrail_rail::LinkId;
use allrail_wire::{Header, Kind};

/// Where a rail is putting a payload.
pub enum Landing {
    /// Straight into a call's buffer.
    Direct {
        /// Whose buffer it is.
        lender: Lender,
        /// The frame's number.
        number: u32,
        /// A replay of that frame. It must wait until this link is fenced.
        parked: Option<(Header, Buffer)>,
    },
    /// Into a buffer of the channels' own.
    Buffer(Buffer),
}

impl Channels {
    /// The rail has begun to read a payload on `link`.
    #[inline]
    pub fn begin_landing(&mut self, link: LinkId, landing: Landing) {
        self.link(link).landings.push_back(landing);
    }

    /// The oldest payload on `link` is whole.
    #[inline]
    pub fn end_landing(&mut self, link: LinkId) -> Option<Landing> {
        self.link(link).landings.pop_front()
    }

    /// The link on which the frame with this header is landing straight in its destination, and
    /// which of its landings that is.
    #[inline]
    pub fn rival(&self, peer: ChannelId, header: &Header) -> Option<(LinkId, usize)> {
        let piece = header.kind == Kind::Eager as u8 || header.kind == Kind::Rendezvous as u8;
        let mut links = self.links_in(peer);
        links.find_map(|link| Some((link.id, link.landing_of(header.number).filter(|_| piece)?)))
    }

    /// Keeps the replay of a frame until its [`rival`](Self::rival) is fenced. The sender has left that
    /// link, but its rail may yet write to the destination.
    pub fn park(&mut self, (rival, index): (LinkId, usize), header: Header, payload: Buffer) {
        if let Landing::Direct { parked, .. } = &mut self.link(rival).landings[index] {
            *parked = Some((header, payload));
        }
        self.raise(LinkEvent::Fence(rival, Reason::Left));
    }
}
