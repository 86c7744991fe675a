//! What the channels need their owner to do about links.

use crate::{ChannelId, Way};
use allrail_rail::LinkId;

/// A change in a link, or a need for one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkEvent {
    /// Frames wait for this channel to get a link.
    NeedLink(ChannelId),
    /// A link of this channel works, for the first time or after a silence.
    LinkUp(ChannelId, Way),
    /// A link of this channel is silent. Another should be dialled beside it.
    LinkSilent(ChannelId, Way),
    /// A link is gone. Its frames go on another.
    LinkDown {
        /// Its channel.
        channel: ChannelId,
        /// How it ran.
        way: Way,
        /// Whether it was carrying frames.
        in_use: bool,
        /// Whether it has been seen to carry long frames.
        has_carried_data: bool,
        /// What the rail or the owner said.
        cause: String,
    },
    /// If this link is still there, it is to be fenced and then reported down.
    Fence(LinkId, Reason),
    /// Frames have waited too long for this channel to get a link that works.
    NoPath(ChannelId),
}

/// Why a link is to be fenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It is silent, and another is not.
    Silent,
    /// The peer has given it up.
    Left,
    /// A newer one has its path.
    Replaced,
    /// There is a better one, or nothing left for it to relay.
    Needless,
}
