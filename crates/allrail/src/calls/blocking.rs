//! Calls that return when they have finished.

use crate::{Group, Reduction, Tensor};
use allrail_group::RawCall;
use allrail_types::Operation::*;
use allrail_types::{Element, Result};

impl Group {
    /// Replaces `values` with their reduction over all ranks. Every rank gets the same bits.
    pub fn all_reduce<T: Element>(
        &self,
        values: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(AllReduce, None, values)))
    }

    /// Writes the reduction of every rank's `input` to `output`, which is as long.
    pub fn all_reduce_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(AllReduce, Some(input), output)))
    }

    /// Replaces the root's `values` with their reduction over all ranks. The others' stay as they are.
    pub fn reduce<T: Element>(
        &self,
        values: &mut [T],
        op: impl Into<Reduction<T>>,
        root: usize,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(Reduce, None, values).root(root)))
    }

    /// Writes the reduction of every rank's `input` to the root's `output`. The others' is not used.
    pub fn reduce_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
        root: usize,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(Reduce, Some(input), output).root(root)))
    }

    /// Replaces `values` with the root's.
    pub fn broadcast<T: Element>(&self, values: &mut [T], root: usize) -> Result<()> {
        self.0.call(RawCall::new(Broadcast, None, values).root(root))
    }

    /// Gives every rank the tensor that exactly one of them passes. The others pass `None`, and need
    /// not know its type, shape or source. With no source, or two, every rank gets an error and the
    /// group stays usable.
    pub fn broadcast_tensor(&self, tensor: &mut Option<Tensor>) -> Result<()> {
        self.0.call(Tensor::broadcast(tensor))
    }

    /// Writes every rank's `input` to `output`, in rank order.
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.0.call(RawCall::new(AllGather, Some(input), output))
    }

    /// The same, where each rank's input already lies in its block of `values`.
    pub fn all_gather_in_place<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.0.call(RawCall::new(AllGather, None, values))
    }

    /// [`all_gather`](Self::all_gather), where rank `r` has `counts[r]` elements. As in all uneven
    /// calls but all-to-all, every rank passes the same counts.
    pub fn all_gather_uneven<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.0.call(RawCall::new(AllGatherUneven, Some(input), output).counts(counts))
    }

    /// Writes every rank's `input` to the root's `output`, in rank order. The others' is not used.
    pub fn gather<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.0.call(RawCall::new(Gather, Some(input), output).root(root))
    }

    /// [`gather`](Self::gather), where rank `r` has `counts[r]` elements.
    pub fn gather_uneven<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.0.call(RawCall::new(GatherUneven, Some(input), output).counts(counts).root(root))
    }

    /// Writes block `r` of the root's `input` to the `output` of rank `r`. The others' input is not used.
    pub fn scatter<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.0.call(RawCall::new(Scatter, Some(input), output).root(root))
    }

    /// [`scatter`](Self::scatter), where block `r` has `counts[r]` elements.
    pub fn scatter_uneven<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.0.call(RawCall::new(ScatterUneven, Some(input), output).counts(counts).root(root))
    }

    /// Writes block `r` of the reduction of every rank's `input` to the `output` of rank `r`.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(ReduceScatter, Some(input), output)))
    }

    /// [`reduce_scatter`](Self::reduce_scatter), where block `r` has `counts[r]` elements.
    pub fn reduce_scatter_uneven<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.0.call(
            op.into().attach(RawCall::new(ReduceScatterUneven, Some(input), output).counts(counts)),
        )
    }

    /// Writes block `r` of the `input` of rank `s` to block `s` of the `output` of rank `r`.
    pub fn all_to_all<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.0.call(RawCall::new(AllToAll, Some(input), output))
    }

    /// [`all_to_all`](Self::all_to_all), where this rank sends `sends[r]` elements to rank `r` and
    /// gets `receives[r]` from it.
    pub fn all_to_all_uneven<T: Element>(
        &self,
        input: &[T],
        sends: &[usize],
        output: &mut [T],
        receives: &[usize],
    ) -> Result<()> {
        self.0.call(
            RawCall::new(AllToAllUneven, Some(input), output).counts_each_way(sends, receives),
        )
    }

    /// Returns once every rank has called it, and the calls before it have finished.
    pub fn barrier(&self) -> Result<()> {
        self.0.call(RawCall::barrier())
    }

    /// Returns once every rank has reached the barrier called `name`, which takes no place in the
    /// order of calls. A timeout names the ranks that are missing, and leaves the group usable.
    pub fn named_barrier(&self, name: &str) -> Result<()> {
        Ok(self.queue().named_barrier(name)?.wait()?)
    }

    /// Sends `values` to rank `to`, which may be this one. It returns when they may be changed,
    /// which may be before the peer has them, or only once the peer receives them.
    ///
    /// Messages take no place in the order of calls. Those from one rank with one tag keep their order.
    pub fn send<T: Element>(&self, values: &[T], to: usize, tag: u64) -> Result<()> {
        self.0.call(RawCall::send(values, to, tag))
    }

    /// [`send`](Self::send), which returns once the peer holds the whole message. That needs no
    /// receive while the peer's [inbox](crate::Settings::inbox) has room.
    pub fn send_acknowledged<T: Element>(&self, values: &[T], to: usize, tag: u64) -> Result<()> {
        self.0.call(RawCall::send(values, to, tag).acknowledged(true))
    }

    /// Receives the next message with `tag` from rank `from`, or from any rank with `None`, and
    /// returns its sender.
    ///
    /// If the message's type or count differ, that is an error, and the message stays for another
    /// receive. So does one that comes after a timeout. Either way the group stays usable.
    pub fn receive<T: Element>(
        &self,
        values: &mut [T],
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<usize> {
        let mut sender = 0;
        self.0.call(RawCall::receive(values, from.into(), tag).report_sender(&mut sender))?;
        Ok(sender)
    }
}
