//! Events about links, which the engine must act on.

use crate::ids::ChannelId;
use crate::link::LinkInfo;
use allrail_rail::LinkId;

/// A change in a link, or a need for one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkEvent {
    /// Frames wait for this channel to get a link.
    NeedLink(ChannelId),
    /// A link of this channel works, for the first time or after it was silent.
    LinkUp(ChannelId, LinkInfo),
    /// A link of this channel is silent. Another link should be dialled while this one stays open.
    LinkSilent(ChannelId, LinkInfo),
    /// A link is gone. Its frames are replayed on another link.
    LinkDown {
        /// Its channel.
        channel: ChannelId,
        /// The link's rail and path.
        info: LinkInfo,
        /// Whether the link was carrying frames.
        in_use: bool,
        /// Whether the link has been seen to deliver long frames.
        has_carried_data: bool,
        /// The reason that the rail or the engine gave.
        cause: String,
    },
    /// Fence this link, if it still exists, and then report it down.
    Fence(LinkId, FenceReason),
    /// Frames have waited too long for this channel to get a link that works.
    NoPath(ChannelId),
}

/// Why a link is to be fenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FenceReason {
    /// The link is silent, and another link to that peer works.
    Silent,
    /// The peer has stopped using the link.
    Left,
    /// A newer link has taken the same path.
    Replaced,
    /// A link of a better tier works, or this is a relay's leg whose other leg is gone.
    Needless,
}
