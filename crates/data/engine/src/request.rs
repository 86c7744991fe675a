//! What goes into the engine with a call, and what comes out.

use crate::{GroupIndex, Timing};
use allrail_rail::Span;
use allrail_reduce::Kernel;
use allrail_types::{Algorithm, Call, DType, Error, GroupId, Rank, Result};
use std::ptr::NonNull;
use std::time::Duration;

/// A reduction that the caller supplies.
pub trait Reduce: Sync {
    /// Reduces `sources` from left to right. Returns false if that failed.
    ///
    /// # Safety
    /// As for [`Kernel::apply`], with each source as long as `into`.
    unsafe fn reduce(&self, into: Span, sources: &[*const u8]) -> bool;
}

/// Makes room for a tensor once its type and shape are known.
///
/// # Safety
/// The room must hold that tensor, and be the call's alone for as long as its other memory is.
pub unsafe trait Allocate: Send {
    /// Returns the room.
    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<Span>;
}

/// What a call needs beside its buffers. Pointers are good for as long as those are.
#[derive(Clone, Copy, Debug)]
pub enum Helper {
    /// Nothing.
    None,
    /// A built-in reduction.
    Kernel(Kernel),
    /// The caller's reduction.
    Custom(NonNull<dyn Reduce>),
    /// Where a receive writes its sender's rank.
    Source(NonNull<usize>),
    /// Makes the output.
    Allocator(NonNull<dyn Allocate>),
}

// SAFETY: what is shared is `Sync`, and what is exclusive is `Send`.
unsafe impl Send for Helper {}

/// What a call borrows.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// What it reads. `None` for a call in place.
    pub input: Option<Span>,
    /// What it writes.
    pub output: Span,
    /// The rest.
    pub helper: Helper,
}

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
