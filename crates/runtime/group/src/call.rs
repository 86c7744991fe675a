//! The arguments of any operation, in a form that is not generic over the element type.

use allrail_engine::{Allocate, CallExtra, Details, Reduce};
use allrail_rail::Span;
use allrail_types::{DType, Element, Op, Operation};
use std::ptr::NonNull;

/// A call's arguments, not yet checked. It borrows its input and its output for `'a`, the output
/// exclusively.
///
/// Arguments that the operation does not take are ignored.
#[derive(Debug)]
#[must_use]
pub struct RawCall<'a> {
    pub(crate) operation: Operation,
    pub(crate) dtype: DType,
    pub(crate) input: Option<Span>,
    pub(crate) output: Span,
    pub(crate) op: Option<Op>,
    pub(crate) extra: CallExtra,
    pub(crate) residual: Option<Span>,
    pub(crate) root: Option<usize>,
    pub(crate) details: Details<'a>,
    pub(crate) tag: u64,
    pub(crate) acknowledged: bool,
}

impl<'a> RawCall<'a> {
    /// A call on slices. With no `input`, it is in place.
    #[inline]
    pub fn new<T: Element>(
        operation: Operation,
        input: Option<&'a [T]>,
        output: &'a mut [T],
    ) -> Self {
        // SAFETY: both are borrowed for `'a`, and hold this type.
        unsafe { Self::from_spans(operation, T::DTYPE, input.map(Span::of), Span::of_mut(output)) }
    }

    /// A call on raw memory. With no `input`, it is in place.
    ///
    /// # Safety
    /// Both spans must hold whole elements of `dtype`, and must not overlap. For `'a`, the input
    /// must be readable and stay unchanged, and nothing else may use the output.
    #[inline]
    pub unsafe fn from_spans(
        operation: Operation,
        dtype: DType,
        input: Option<Span>,
        output: Span,
    ) -> Self {
        Self {
            operation,
            dtype,
            input,
            output,
            op: None,
            extra: CallExtra::None,
            residual: None,
            root: None,
            details: Details::None,
            tag: 0,
            acknowledged: false,
        }
    }

    /// A barrier.
    #[inline]
    pub fn barrier() -> Self {
        Self::new::<u8>(Operation::Barrier, None, &mut [])
    }

    /// A send of `values` to rank `to`.
    #[inline]
    pub fn send<T: Element>(values: &'a [T], to: usize, tag: u64) -> Self {
        Self::new(Operation::Send, Some(values), &mut []).root(to).tag(tag)
    }

    /// A receive from rank `from`, or else from any.
    #[inline]
    pub fn receive<T: Element>(values: &'a mut [T], from: Option<usize>, tag: u64) -> Self {
        Self::new(Operation::Receive, None, values).root(from).tag(tag)
    }

    /// The broadcast of a tensor, on the rank that has it.
    ///
    /// # Safety
    /// `data` must hold the elements that `dtype` and `shape` state, and nothing else may use it
    /// for `'a`.
    pub unsafe fn send_tensor(dtype: DType, shape: &'a [usize], data: Span) -> Self {
        let details = Details::Tensor(Some((dtype, shape)));
        Self { operation: Operation::BroadcastTensor, output: data, details, ..Self::barrier() }
    }

    /// The broadcast of a tensor, on a rank that receives it. `allocator` provides the memory.
    pub fn receive_tensor(allocator: &'a mut (dyn Allocate + 'static)) -> Self {
        let extra = CallExtra::Allocator(NonNull::from(allocator));
        let details = Details::Tensor(None);
        Self { operation: Operation::BroadcastTensor, extra, details, ..Self::barrier() }
    }

    /// The type of the call's elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Sets a built-in reduction.
    #[inline]
    pub fn op(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    /// Sets a custom reduction.
    ///
    /// # Safety
    /// `reduction` must be for this call's type, and the operation must be one that reduces.
    #[inline]
    pub unsafe fn custom_op(self, reduction: &'a (dyn Reduce + 'static)) -> Self {
        Self { extra: CallExtra::Custom(NonNull::from(reduction)), ..self }
    }

    /// Gives an all-reduce error feedback. `residual` has an `f32` for each element, at first zero.
    /// A compressed call adds it to what this rank compresses, and leaves in it what was rounded away.
    ///
    /// # Safety
    /// `residual` must be writable, and nothing else may use it for `'a`.
    #[inline]
    pub unsafe fn residual(self, residual: Option<Span>) -> Self {
        Self { residual, ..self }
    }

    /// Sets the root of a collective, or the peer of a message.
    #[inline]
    pub fn root(self, root: impl Into<Option<usize>>) -> Self {
        Self { root: root.into(), ..self }
    }

    /// Sets the count of each block of an uneven call.
    #[inline]
    pub fn counts(self, counts: &'a [usize]) -> Self {
        self.counts_each_way(counts, counts)
    }

    /// Sets the counts of an uneven all-to-all, whose input and output have different blocks.
    #[inline]
    pub fn counts_each_way(self, sends: &'a [usize], receives: &'a [usize]) -> Self {
        Self { details: Details::Counts(sends, receives), ..self }
    }

    /// Sets a message's tag.
    #[inline]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// Sets whether a send waits until its peer holds the message.
    #[inline]
    pub fn acknowledged(self, acknowledged: bool) -> Self {
        Self { acknowledged, ..self }
    }

    /// Makes a receive write its sender's rank to `sender`.
    #[inline]
    pub fn report_sender(self, sender: &'a mut usize) -> Self {
        match self.operation {
            Operation::Receive => Self { extra: CallExtra::Source(sender.into()), ..self },
            _ => self,
        }
    }
}
