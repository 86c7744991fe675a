"""The calls of a group, written once for their blocking and their queued form."""

from collections.abc import Callable, Sequence
from typing import Generic, Literal, TypeVar

from allrail import _native

Op = Literal["sum", "mean", "product", "min", "max", "and", "or", "xor"]
Buffer = object
"""Contiguous host memory: anything with the buffer protocol or DLPack, or a DLPack capsule."""

Done = TypeVar("Done")
Sender = TypeVar("Sender")
Values = TypeVar("Values")


class Calls(Generic[Done, Sender, Values]):
    """The calls of a group. Every rank must make the collectives in the same order.

    Buffers are used without a copy, as flat sequences of elements. With `counts`, rank `r`'s block
    has `counts[r]` elements, and every rank passes the same list.
    """

    _group: _native.Group
    # The native method that makes a call. Arguments are positional, since names take longer.
    _call: Callable[..., Done]

    def _finish(self, pending: _native.Pending) -> "Done | Sender | Values":
        raise NotImplementedError

    def all_reduce(self, values: Buffer, op: Op = "sum", *, out: Buffer = None) -> Done:
        """Reduces `values` over all ranks, in place or into `out`."""
        return self._call("all-reduce", values, values if out is None else out, op)

    def reduce(self, values: Buffer, root: int, op: Op = "sum", *, out: Buffer = None) -> Done:
        """Like `all_reduce`, but only the root gets the result."""
        if out is None and root == self._group.rank:
            out = values
        return self._call("reduce", values, out, op, root)

    def broadcast(self, values: Buffer, root: int) -> Done:
        """Replaces `values` with the root's."""
        return self._call("broadcast", None, values, "sum", root)

    def broadcast_array(self, array: Buffer = None) -> Values:
        """Gives every rank a copy of the array that exactly one passes, with its type and shape.

        The result has DLPack: pass it to `numpy.from_dlpack` or `torch.from_dlpack`.
        """
        return self._finish(self._group.broadcast_array(array))  # type: ignore[return-value]

    def all_gather(
        self, values: Buffer, out: Buffer, *, counts: Sequence[int] | None = None
    ) -> Done:
        """Writes every rank's `values` to `out`, in rank order."""
        return self._call("all-gather", values, out, "sum", None, counts)

    def gather(
        self, values: Buffer, out: Buffer, root: int, *, counts: Sequence[int] | None = None
    ) -> Done:
        """Like `all_gather`, but only the root gets the result. Others may pass None for `out`."""
        return self._call("gather", values, out, "sum", root, counts)

    def scatter(
        self, values: Buffer, out: Buffer, root: int, *, counts: Sequence[int] | None = None
    ) -> Done:
        """Writes block `r` of the root's `values` to `out` on rank `r`. Others may pass None."""
        return self._call("scatter", values, out, "sum", root, counts)

    def reduce_scatter(
        self, values: Buffer, out: Buffer, op: Op = "sum", *, counts: Sequence[int] | None = None
    ) -> Done:
        """Writes block `r` of the reduction of every rank's `values` to `out` on rank `r`."""
        return self._call("reduce-scatter", values, out, op, None, counts)

    def all_to_all(
        self,
        values: Buffer,
        out: Buffer,
        *,
        sends: Sequence[int] | None = None,
        receives: Sequence[int] | None = None,
    ) -> Done:
        """Writes block `r` of `values` on rank `s` to block `s` of `out` on rank `r`.

        `sends` and `receives` give the elements for and from each rank, if the blocks are uneven.
        """
        return self._call("all-to-all", values, out, "sum", None, sends, receives)

    def barrier(self) -> Done:
        """Ends once every rank has called it, and the calls before it have finished."""
        return self._call("barrier")

    def named_barrier(self, name: str) -> Done:
        """Ends once every rank has reached the barrier called `name`.

        It is not ordered with the group's other calls. A timeout names the ranks that are missing,
        and leaves the group usable.
        """
        return self._finish(self._group.named_barrier(name))  # type: ignore[return-value]

    def send(self, values: Buffer, to: int, tag: int = 0, *, acknowledged: bool = False) -> Done:
        """Sends `values` to rank `to`. With `acknowledged`, ends only once they have arrived."""
        operation = "send-acknowledged" if acknowledged else "send"
        return self._call(operation, values, None, "sum", to, None, None, tag)

    def receive(self, out: Buffer, source: int | None = None, tag: int = 0) -> Sender:
        """Receives the next message with `tag` from `source` or any rank. Returns its sender."""
        return self._call("receive", None, out, "sum", source, None, None, tag)  # type: ignore[return-value]
