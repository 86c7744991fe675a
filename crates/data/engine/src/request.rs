//! What goes into the engine with a call, and what comes out.

use crate::{GroupIndex, Timing};
use allrail_executor::Memory;
use allrail_types::{Algorithm, Call, DType, Error, GroupId, Rank};
use std::time::Duration;

/// How a send or a receive is matched. The peer is the call's root. With no root, any sender matches.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    /// The tag.
    pub tag: u64,
    /// The number of the rail that the message is pinned to.
    pub rail: Option<usize>,
    /// Whether a send waits until its peer holds the message.
    pub acknowledged: bool,
}

/// The arguments that only some calls have.
#[derive(Clone, Copy, Debug)]
pub enum Details<'a> {
    /// Nothing.
    None,
    /// The counts of an uneven call's input and output blocks.
    Counts(&'a [usize], &'a [usize]),
    /// The type and shape of a tensor to broadcast, on the rank that has it.
    Tensor(Option<(DType, &'a [usize])>),
    /// The tag and options of a send or a receive.
    Message(Message),
}

/// A call and its memory.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The call's group.
    pub group: GroupIndex,
    /// The call's description.
    pub call: Call,
    /// The call's buffers. They must have the lengths that the description implies.
    pub memory: Memory,
    /// Any further arguments.
    pub details: Details<'a>,
    /// A timeout for this call alone.
    pub timeout: Option<Duration>,
}

/// A finished call. Neither the engine nor a rail refers to its memory.
#[derive(Debug)]
pub struct Finished<'a, T> {
    /// The ticket that was submitted with the call. It stays in the engine until another call replaces
    /// it, so take out whatever should be dropped now.
    pub ticket: &'a mut T,
    /// Why the call failed, if it did.
    pub error: Option<Error>,
    /// The call's description.
    pub call: &'a Call,
    /// The size of the call's larger buffer.
    pub bytes: usize,
    /// The call's group.
    pub group: GroupId,
    /// The epoch to which that group belongs.
    pub epoch: u32,
    /// A collective's position in its group, or a message's position among those between its two ranks.
    pub sequence: u64,
    /// This member's rank in the group.
    pub rank: Rank,
    /// The size of the group.
    pub ranks: u32,
    /// The algorithm that ran.
    pub algorithm: Algorithm,
    /// Where the call's time went.
    pub timing: &'a Timing,
}
