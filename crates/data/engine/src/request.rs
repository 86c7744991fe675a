//! What goes into the engine with a call, and what comes out.

use crate::{GroupIndex, Timing};
use allrail_executor::Memory;
use allrail_types::{Algorithm, Call, DType, Error, GroupId, Rank};
use std::time::Duration;

/// How a send or a receive is matched. The other end is the call's root, or any rank without one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    /// The tag.
    pub tag: u64,
    /// The number of the rail that it is pinned to.
    pub rail: Option<usize>,
    /// Whether a send waits until its peer holds the message.
    pub acknowledged: bool,
}

/// What only some calls have.
#[derive(Clone, Copy, Debug)]
pub enum Details<'a> {
    /// Nothing.
    None,
    /// The counts of an uneven call's input and output blocks.
    Counts(&'a [usize], &'a [usize]),
    /// The type and shape of a tensor to broadcast, on the rank that has it.
    Tensor(Option<(DType, &'a [usize])>),
    /// A send's or receive's.
    Message(Message),
}

/// A call and its memory.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Its group.
    pub group: GroupIndex,
    /// Its description.
    pub call: Call,
    /// What it borrows. The buffers must have the lengths that the description implies.
    pub memory: Memory,
    /// What else it has.
    pub details: Details<'a>,
    /// A timeout of its own.
    pub timeout: Option<Duration>,
}

/// A call whose memory the engine and the rails have let go of.
#[derive(Debug)]
pub struct Finished<'a, T> {
    /// What was submitted with it. It stays in the engine until another call replaces it, so take
    /// out whatever should be dropped now.
    pub ticket: &'a mut T,
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// Its description.
    pub call: &'a Call,
    /// The size of its larger buffer.
    pub bytes: usize,
    /// Its group.
    pub group: GroupId,
    /// That group's.
    pub epoch: u32,
    /// Its position in that group, or a message's among those between its two ranks.
    pub sequence: u64,
    /// This member's rank in the group.
    pub rank: Rank,
    /// The size of the group.
    pub ranks: u32,
    /// The algorithm that ran.
    pub algorithm: Algorithm,
    /// Where its time went.
    pub timing: &'a Timing,
}
