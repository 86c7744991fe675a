//! Links that a calling thread can use directly, one frame at a time.

use allrail_wire::Header;

/// What became of a frame that was offered to a [`DirectLink`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offered {
    /// The link has a copy of the whole frame.
    Sent,
    /// The link has no room until the peer reads.
    Full,
    /// The frame must be [posted](crate::Rail::post) instead.
    Refused,
}

/// What a [`DirectLink`] has next.
pub enum Peeked<'a> {
    /// Nothing has arrived.
    Nothing,
    /// A whole frame, in the link's own memory.
    Frame(&'a Header, &'a [u8]),
    /// Something that only [`Rail::receive`](crate::Rail::receive) can deliver.
    Other,
}

/// A lossless link on which a frame is sent or read at once, with no queue and no
/// [`Sink`](crate::Sink). Its frames keep their order with those that go the ordinary way.
pub trait DirectLink {
    /// Sends a whole frame, or nothing. [`wake_peer`](Self::wake_peer) must follow.
    fn offer(&mut self, header: &Header, payload: &[u8]) -> Offered;

    /// Wakes the peer if it sleeps. This waits until the peer can see what was sent.
    fn wake_peer(&mut self);

    /// Shows the next frame, and leaves it in the link.
    fn peek(&mut self) -> Peeked<'_>;

    /// Removes the frame that [`peek`](Self::peek) has just shown.
    fn pop(&mut self);
}
