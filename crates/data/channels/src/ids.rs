//! The ids of channels, calls and links.

use allrail_rail::LinkId;

/// Identifies a stream of frames to one peer. The main channel's id is the peer's member number.
/// There is also one channel for each rail, for the messages that are pinned to that rail.
pub type ChannelId = u32;

/// The number that the engine gives to a call.
pub type CallId = u32;

/// Identifies the call whose buffer a zero-copy frame refers to, so that the buffer can be given back.
#[derive(Clone, Copy, Debug)]
pub struct BufferOwner {
    /// The call.
    pub call: CallId,
    /// Which part of the call. Only the engine interprets this.
    pub part: [u32; 2],
}

/// Makes link ids. Each contains the link's key in its table, and none is used twice.
#[derive(Default)]
pub struct LinkIds(u64);

impl LinkIds {
    const KEY_BITS: u32 = 24;

    pub fn next(&mut self, key: usize) -> LinkId {
        self.0 += 1;
        LinkId(self.0 << Self::KEY_BITS | key as u64)
    }

    #[inline]
    pub fn key(id: LinkId) -> usize {
        (id.0 & ((1 << Self::KEY_BITS) - 1)) as usize
    }
}
