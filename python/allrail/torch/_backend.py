"""PyTorch's collectives and messages, as calls of an allrail group."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allrail import InvalidError
from allrail.torch import _several, _sparse
from allrail.torch._base import BackendBase
from allrail.torch._buffers import (
    capsule,
    copy_back_blocks,
    flat_copy,
    flat_output,
    only,
    readable,
    writable,
)
from allrail.torch._reductions import op_of, prepare
from allrail.torch._room import WaitingQueue
from allrail.torch._work import Fixup, Work

Tensors = list[Tensor]
Item = TypeVar("Item")
Method = TypeVar("Method", bound=Callable[..., Work])


def _ordered(name: str, *, copies: bool) -> Callable[[Method], Method]:
    """Orders a collective after earlier callbacks and after conflicting copies.

    The profiler calls it `name`. The method's last argument must be its options. `copies` says that
    it copies even plain inputs.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def ordered(self: "Backend", *arguments: Any, **named: Any) -> Work:
            given = [*arguments, *named.values()]
            # The inputs follow the outputs, unless the call is in place.
            inputs = given[1] if len(given) > 2 else given[0]
            reduction = getattr(given[-1], "reduceOp", None)
            is_scaled = reduction is not None and op_of(reduction) is None
            has_several = isinstance(inputs, list) and len(inputs) > 1
            make = functools.partial(method, self, *arguments, **named)

            def call() -> Work:
                self._copy_order.await_conflicts(given, copies=copies or is_scaled or has_several)
                return self._profile(name, inputs, make, id(self))

            return self._call_in_order(call, given[-1])

        return cast(Method, ordered)

    return decorate


class Backend(BackendBase):
    @_ordered("broadcast", copies=False)
    def broadcast(self, tensors: Tensors, opts: c10d.BroadcastOptions) -> Work:
        fixups: list[Fixup] = []
        _several.check_alike(tensors)
        if not 0 <= opts.rootTensor < len(tensors):
            raise InvalidError(f"rootTensor is {opts.rootTensor}, in a list of {len(tensors)}")
        tensor = tensors[opts.rootTensor]
        root = opts.rootRank
        values = readable(tensor) if root == self.rank() else writable(tensor, fixups)
        fixups += _several.copies_of(tensor, tensors)
        call = self._queue(opts).broadcast(capsule(values), root)
        return self._collective([call], tensors, fixups, opts)

    @_ordered("all_reduce", copies=False)
    def allreduce(self, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work:
        fixups: list[Fixup] = []
        tensor = _first(tensors)
        if tensor.is_sparse and op_of(opts.reduceOp) != "sum":
            raise InvalidError("sparse tensors can only be reduced with SUM")
        if len(tensors) > 1:
            tensor = _several.fold(tensors, prepare(opts.reduceOp, tensor)[0])
        copies = _several.copies_of(tensor, tensors)
        queue = self._queue(opts)
        if tensor.is_sparse:
            calls = _sparse.all_reduce(self._group(), queue, tensor, fixups)
        else:
            out = writable(tensor, fixups, read=True)
            op, values = prepare(opts.reduceOp, out)
            into = None if values is out else capsule(out)
            calls = [queue.all_reduce(capsule(values), op, out=into)]
        return self._collective(calls, tensors, fixups + copies, opts)

    allreduce_sparse = allreduce

    @_ordered("all_reduce", copies=False)
    def compressed_mean(
        self, residual: Tensor, tensor: Tensor, compression: str, opts: c10d.AllreduceOptions
    ) -> Work:
        """An all-reduce with error feedback, which PyTorch's own calls cannot express."""
        fixups: list[Fixup] = []
        values = capsule(writable(tensor, fixups, read=True))
        group = self._group(opts).with_compression(compression)
        queue = WaitingQueue(group, self.job.room, id(self))
        call = queue._all_reduce_with_feedback(values, "mean", capsule(residual))
        return self._collective([call], [tensor], fixups, opts)

    @_ordered("all_reduce", copies=True)
    def allreduce_coalesced(self, tensors: Tensors, opts: c10d.AllreduceCoalescedOptions) -> Work:
        fixups: list[Fixup] = []
        op, flat = prepare(opts.reduceOp, flat_copy(tensors, _first(tensors)))
        copy_back_blocks(flat, tensors, fixups)
        call = self._queue(opts).all_reduce(capsule(flat), op)
        return self._collective([call], tensors, fixups, opts)

    @_ordered("reduce", copies=False)
    def reduce(self, tensors: Tensors, opts: c10d.ReduceOptions) -> Work:
        fixups: list[Fixup] = []
        tensor = only(tensors)
        root = opts.rootRank
        is_root = root == self.rank()
        own = writable(tensor, fixups, read=True) if is_root else readable(tensor)
        op, values = prepare(opts.reduceOp, own)
        out = capsule(own) if is_root and values is not own else None
        call = self._queue(opts).reduce(capsule(values), root, op, out=out)
        return self._collective([call], tensors, fixups, opts)

    @_ordered("all_gather", copies=False)
    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        fixups: list[Fixup] = []
        if len(inputs) > 1:
            return self._all_gather_several(outputs, inputs, opts)
        values = readable(only(inputs))
        blocks = self._blocks(only(outputs))
        out = flat_output(blocks, values, fixups)
        call = self._queue(opts).all_gather(capsule(values), capsule(out), counts=_uneven(blocks))
        return self._collective([call], blocks, fixups, opts)

    def _all_gather_several(
        self, outputs: list[Tensors], inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        """Each list of outputs gets every rank's inputs, in rank order."""
        fixups: list[Fixup] = []
        count = len(inputs) * self.size()
        if list(map(len, outputs)) != [count] * len(inputs):
            raise InvalidError(f"{len(inputs)} inputs need as many lists of {count} outputs")
        tensors = [tensor for each in outputs for tensor in each]
        _several.check_alike(inputs + tensors)
        values = flat_copy(inputs, inputs[0])
        out = flat_output(outputs[0], values, fixups)
        for more in outputs[1:]:
            copy_back_blocks(out, more, fixups)
        call = self._queue(opts).all_gather(capsule(values), capsule(out))
        return self._collective([call], tensors, fixups, opts)

    @_ordered("all_gather", copies=True)
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        fixups: list[Fixup] = []
        sizes = _sizes(inputs)
        if any(_sizes(block) != sizes for block in self._blocks(outputs)):
            raise InvalidError(f"each rank's outputs must have the sizes of the inputs, {sizes}")
        values = flat_copy(inputs, _first(inputs))
        tensors = [tensor for block in outputs for tensor in block]
        out = flat_output(tensors, values, fixups)
        call = self._queue(opts).all_gather(capsule(values), capsule(out))
        return self._collective([call], tensors, fixups, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: c10d.AllgatherOptions) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_ordered("all_gather", copies=False)
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        fixups: list[Fixup] = []
        self._check_pairs(outputs, inputs)
        buffers = []
        for output, input in zip(outputs, inputs, strict=True):
            out = writable(output, fixups)
            buffers.append((capsule(readable(input)), capsule(out)))
        queue = self._queue(opts)
        return self._collective(
            [queue.all_gather(*pair) for pair in buffers], outputs, fixups, opts
        )

    @_ordered("gather", copies=False)
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: c10d.GatherOptions) -> Work:
        fixups: list[Fixup] = []
        values = readable(only(inputs))
        root = opts.rootRank
        blocks = []
        out = None
        if root == self.rank():
            blocks = self._blocks(only(outputs))
            _check_even(blocks, values)
            out = capsule(flat_output(blocks, values, fixups))
        call = self._queue(opts).gather(capsule(values), out, root)
        return self._collective([call], blocks, fixups, opts)

    @_ordered("gather", copies=False)
    def gather_single(self, output: Tensor, input: Tensor, opts: c10d.GatherOptions) -> Work:
        fixups: list[Fixup] = []
        out = writable(output, fixups) if opts.rootRank == self.rank() else None
        values = capsule(readable(input))
        call = self._queue(opts).gather(
            values, None if out is None else capsule(out), opts.rootRank
        )
        return self._collective([call], [output], fixups, opts)

    @_ordered("scatter", copies=True)
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ScatterOptions) -> Work:
        fixups: list[Fixup] = []
        out = writable(only(outputs), fixups)
        root = opts.rootRank
        values = None
        if root == self.rank():
            blocks = self._blocks(only(inputs))
            _check_even(blocks, out)
            values = capsule(flat_copy(blocks, out))
        call = self._queue(opts).scatter(values, capsule(out), root)
        return self._collective([call], outputs, fixups, opts)

    @_ordered("reduce_scatter", copies=True)
    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ReduceScatterOptions
    ) -> Work:
        fixups: list[Fixup] = []
        out = writable(only(outputs), fixups)
        blocks = self._blocks(only(inputs))
        op, values = prepare(opts.reduceOp, flat_copy(blocks, out))
        call = self._queue(opts).reduce_scatter(
            capsule(values), capsule(out), op, counts=_uneven(blocks)
        )
        return self._collective([call], outputs, fixups, opts)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_ordered("reduce_scatter", copies=False)
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: c10d.ReduceScatterOptions
    ) -> Work:
        fixups: list[Fixup] = []
        self._check_pairs(inputs, outputs)
        arguments = []
        for output, input in zip(outputs, inputs, strict=True):
            out = writable(output, fixups)
            op, values = prepare(opts.reduceOp, readable(input))
            arguments.append((capsule(values), capsule(out), op))
        queue = self._queue(opts)
        calls = [queue.reduce_scatter(*each) for each in arguments]
        return self._collective(calls, outputs, fixups, opts)

    @_ordered("all_to_all", copies=True)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: c10d.AllToAllOptions) -> Work:
        fixups: list[Fixup] = []
        values = flat_copy(self._blocks(inputs), inputs[0])
        out = flat_output(self._blocks(outputs), values, fixups)
        call = self._queue(opts).all_to_all(
            capsule(values), capsule(out), sends=_sizes(inputs), receives=_sizes(outputs)
        )
        return self._collective([call], outputs, fixups, opts)

    @_ordered("all_to_all", copies=False)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: c10d.AllToAllOptions,
    ) -> Work:
        fixups: list[Fixup] = []
        out = writable(output, fixups)
        values = readable(input)
        # Always uneven, since another rank may spell out splits that this one leaves to default.
        sends = self._split(input, input_rows)
        receives = self._split(output, output_rows)
        call = self._queue(opts).all_to_all(
            capsule(values), capsule(out), sends=sends, receives=receives
        )
        return self._collective([call], [output], fixups, opts)

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        def make() -> Work:
            tensor = only(tensors)
            call = self._messages().send(capsule(readable(tensor)), to, _unsigned(tag))
            return self._message(call, tensor, [])

        return self._profile("send", tensors, make, None)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        def make() -> Work:
            fixups: list[Fixup] = []
            tensor = only(tensors)
            out = capsule(writable(tensor, fixups))
            return self._message(
                self._messages().receive(out, source, _unsigned(tag)), tensor, fixups
            )

        return self._profile("recvAnySource" if source is None else "recv", tensors, make, None)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _blocks(self, blocks: list[Item]) -> list[Item]:
        if len(blocks) != self.size():
            raise InvalidError(f"the list has {len(blocks)} entries for {self.size()} ranks")
        return blocks

    def _check_pairs(self, wholes: Tensors, parts: Tensors) -> None:
        """Checks all pairs before any is queued, since a refused call must have queued nothing."""
        if len(wholes) != len(parts):
            raise InvalidError("there must be as many outputs as inputs")
        for whole, part in zip(wholes, parts, strict=True):
            if whole.dtype != part.dtype:
                raise InvalidError(f"one call has tensors of {whole.dtype} and of {part.dtype}")
            if whole.numel() != part.numel() * self.size():
                raise InvalidError(
                    f"{whole.numel()} elements are not {self.size()} blocks of {part.numel()}"
                )

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The elements for each rank, given the rows for each. No `rows` means equal shares."""
        total = tensor.size(0) if tensor.dim() else 1
        size = self.size()
        if not rows and total % size:
            raise InvalidError(f"{total} rows cannot be shared equally by {size} ranks")
        rows = self._blocks(rows or [total // size] * size)
        if sum(rows) != total or min(rows) < 0:
            raise InvalidError(f"a tensor of {total} rows cannot be split into {rows}")
        width = math.prod(tensor.shape[1:])
        return [count * width for count in rows]


def _first(tensors: Tensors) -> Tensor:
    if not tensors:
        raise InvalidError("the list of tensors is empty")
    return tensors[0]


def _sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _uneven(blocks: Tensors) -> list[int] | None:
    sizes = _sizes(blocks)
    return sizes if len(set(sizes)) > 1 else None


def _check_even(blocks: Tensors, own: Tensor) -> None:
    if set(_sizes(blocks)) != {own.numel()}:
        raise InvalidError(
            f"the list's tensors have {_sizes(blocks)} elements, not {own.numel()} each"
        )


def _unsigned(tag: int) -> int:
    return tag % (1 << 64)


def backend_of(group: Any) -> Backend | None:
    """The group's backend for CPU tensors, if that is allrail."""
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, Backend) else None
