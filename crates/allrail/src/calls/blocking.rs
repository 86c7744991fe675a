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

    /// Writes the reduction of every rank's `input` to `output`, which must have the same length.
    pub fn all_reduce_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(AllReduce, Some(input), output)))
    }

    /// Replaces the root's `values` with their reduction over all ranks. On other ranks, `values`
    /// is left unchanged.
    pub fn reduce<T: Element>(
        &self,
        values: &mut [T],
        op: impl Into<Reduction<T>>,
        root: usize,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(Reduce, None, values).root(root)))
    }

    /// Writes the reduction of every rank's `input` to the root's `output`. Other ranks do not use
    /// `output`, and may pass an empty one.
    pub fn reduce_into<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
        root: usize,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(Reduce, Some(input), output).root(root)))
    }

    /// Replaces every rank's `values` with the root's.
    pub fn broadcast<T: Element>(&self, values: &mut [T], root: usize) -> Result<()> {
        self.0.call(RawCall::new(Broadcast, None, values).root(root))
    }

    /// Broadcasts a tensor whose type, shape and source the other ranks need not know.
    ///
    /// Exactly one rank passes `Some`. The others pass `None`, which the call fills in. If no rank
    /// or several pass a tensor, every rank gets an error and the group stays usable.
    pub fn broadcast_tensor(&self, tensor: &mut Option<Tensor>) -> Result<()> {
        self.0.call(Tensor::broadcast(tensor))
    }

    /// Writes every rank's `input` to `output`, in rank order. `output` must be
    /// [`size`](Self::size) times as long as `input`.
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.0.call(RawCall::new(AllGather, Some(input), output))
    }

    /// [`all_gather`](Self::all_gather) in one buffer, where the input of rank `r` is already in
    /// block `r` of `values`.
    pub fn all_gather_in_place<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.0.call(RawCall::new(AllGather, None, values))
    }

    /// [`all_gather`](Self::all_gather), where rank `r` has `counts[r]` elements. Every rank passes
    /// the same `counts`.
    pub fn all_gather_uneven<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.0.call(RawCall::new(AllGatherUneven, Some(input), output).counts(counts))
    }

    /// Writes every rank's `input` to the root's `output`, in rank order. Other ranks do not use
    /// `output`, and may pass an empty one.
    pub fn gather<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.0.call(RawCall::new(Gather, Some(input), output).root(root))
    }

    /// [`gather`](Self::gather), where rank `r` has `counts[r]` elements. Every rank passes the
    /// same `counts`.
    pub fn gather_uneven<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.0.call(RawCall::new(GatherUneven, Some(input), output).counts(counts).root(root))
    }

    /// Cuts the root's `input` into a block for each rank, and writes block `r` to the `output` of
    /// rank `r`. Other ranks do not use `input`, and may pass an empty one.
    pub fn scatter<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.0.call(RawCall::new(Scatter, Some(input), output).root(root))
    }

    /// [`scatter`](Self::scatter), where block `r` has `counts[r]` elements. Every rank passes the
    /// same `counts`.
    pub fn scatter_uneven<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.0.call(RawCall::new(ScatterUneven, Some(input), output).counts(counts).root(root))
    }

    /// Reduces every rank's `input`, and writes block `r` of the result to the `output` of rank
    /// `r`. `input` must be [`size`](Self::size) times as long as `output`.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.0.call(op.into().attach(RawCall::new(ReduceScatter, Some(input), output)))
    }

    /// [`reduce_scatter`](Self::reduce_scatter), where block `r` has `counts[r]` elements. Every
    /// rank passes the same `counts`.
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

    /// Returns once every rank has called it, and the group's earlier collectives have finished.
    pub fn barrier(&self) -> Result<()> {
        self.0.call(RawCall::barrier())
    }

    /// Returns once every rank has reached the barrier called `name`.
    ///
    /// The barrier is matched by its name, and is not ordered with the group's other calls. If it
    /// times out, the error names the missing ranks, and the group stays usable.
    pub fn named_barrier(&self, name: &str) -> Result<()> {
        Ok(self.queue().named_barrier(name)?.wait()?)
    }

    /// Sends `values` to rank `to`, which may be this rank. Returns when `values` may be changed.
    /// That may be before the peer has them, or only after the peer has posted its receive.
    ///
    /// Messages are not ordered with collectives. Messages from one rank with one tag keep their
    /// order.
    pub fn send<T: Element>(&self, values: &[T], to: usize, tag: u64) -> Result<()> {
        self.0.call(RawCall::send(values, to, tag))
    }

    /// Like [`send`](Self::send), but returns only once the peer holds the whole message. The peer
    /// need not have posted a receive, if its [inbox](crate::Settings::inbox) has room.
    pub fn send_acknowledged<T: Element>(&self, values: &[T], to: usize, tag: u64) -> Result<()> {
        self.0.call(RawCall::send(values, to, tag).acknowledged(true))
    }

    /// Receives the next message with `tag` from rank `from`, or from any rank with `None`, and
    /// returns its sender.
    ///
    /// If the message's type or count differs from that of `values`, the call fails, and the
    /// message stays for another receive. A message that begins to arrive after the call has timed
    /// out also stays. In both cases the group stays usable.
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
