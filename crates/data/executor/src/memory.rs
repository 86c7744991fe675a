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

/// Allocates a tensor's buffer once its type and shape are known.
///
/// # Safety
/// The buffer must hold that tensor, and be the call's alone for as long as the call's other memory is.
pub unsafe trait Allocate: Send {
    /// Returns the buffer.
    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<Span>;
}

/// What a call needs besides its buffers. The pointers are valid for as long as the buffers are.
#[derive(Clone, Copy, Debug)]
pub enum CallExtra {
    /// Nothing.
    None,
    /// A built-in reduction.
    Kernel(Kernel),
    /// The caller's reduction.
    Custom(NonNull<dyn Reduce>),
    /// Where a receive writes its sender's rank.
    Source(NonNull<usize>),
    /// Allocates the output of a tensor's broadcast.
    Allocator(NonNull<dyn Allocate>),
}

// SAFETY: a `Reduce` is `Sync`. The other pointers are exclusive, and what they point to is `Send`.
unsafe impl Send for CallExtra {}

/// The caller's memory that a call uses.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The buffer to read. `None` for a call in place.
    pub input: Option<Span>,
    /// The buffer to write.
    pub output: Span,
    /// The call's reduction, or whatever else it needs.
    pub extra: CallExtra,
    /// For a compressed all-reduce with error feedback: an `f32` for each element, which holds what
    /// this rank has rounded away so far.
    pub residual: Option<Span>,
}

impl Memory {
    /// The memory of a call that has no residual.
    #[inline]
    pub fn new(input: Option<Span>, output: Span, extra: CallExtra) -> Self {
        Self { input, output, extra, residual: None }
    }

    /// The size of the larger buffer.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.output.len().max(self.input.map_or(0, Span::len))
    }
}
