//! What a link is for, as its dialler describes it.

use allrail_types::Member;
use bytemuck::{Pod, Zeroable};

/// The most relays between the two ends of a link.
pub const MAX_RELAYS: usize = 30;

/// Part of the handshake. A relay passes it on unchanged.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    /// Counts the dialler's attempts, so that a late link cannot replace a newer one. The upper half is the
    /// dialler's epoch, so that the link is never mistaken for one of a later member in the same seat.
    pub generation: u64,
    /// The most shared memory that the link may use, or zero for no limit.
    pub memory_bytes: u64,
    /// Which of the paths between its two ends the link takes. A newer link on that path replaces it.
    pub path: u16,
    /// A channel uses only the links of its lowest tier that has any.
    pub tier: u8,
    /// [`Label::PINNED`], [`Label::PROBE`] and [`Label::STRIPED`].
    pub flags: u8,
    /// Which of its own links to the next member a relay tries first.
    pub lane: u16,
    route_len: u16,
    route: [Member; MAX_RELAYS + 2],
}

impl Label {
    /// The link carries only the messages that are pinned to its rail.
    pub const PINNED: u8 = 1;
    /// The link only tests its path, and is closed at once.
    pub const PROBE: u8 = 2;
    /// The link shares its channel's traffic with other links.
    pub const STRIPED: u8 = 4;

    /// Whether the label has this flag.
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// For a relayed link the dialler, the relays and the far end. Empty for a direct one.
    pub fn route(&self) -> &[Member] {
        &self.route[..usize::from(self.route_len).min(self.route.len())]
    }

    /// Sets the [`route`](Self::route), which has at most [`MAX_RELAYS`] relays.
    pub fn set_route(&mut self, route: &[Member]) {
        self.route[..route.len()].copy_from_slice(route);
        self.route_len = route.len() as u16;
    }
}
