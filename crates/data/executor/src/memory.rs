//! The caller's memory, as a call uses it.

use allrail_rail::Span;
use allrail_reduce::Kernel;
use allrail_types::{DType, Result};
use std::ptr::NonNull;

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
