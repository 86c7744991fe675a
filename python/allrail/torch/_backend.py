"""PyTorch's collectives and messages, as calls of an allrail group."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allrail import InvalidError
from allrail.torch import _several, _sparse
from allrail.torch._base import BackendBase
from allrail.torch._buffers import (
    Values,
    assign,
    capsule,
    copy_back_blocks,
    flat_copy,
    flat_output,
    only,
    readable,
    tensors_in,
    writable,
)
from allrail.torch._reductions import checked_op, op_of, prepare
from allrail.torch._staging.chain import Chain
from allrail.torch._staging.queue import TensorQueue
from allrail.torch._work import Fixup, Work

Tensors = list[Tensor]
Item = TypeVar("Item")
Arguments = ParamSpec("Arguments")


def _ordered(
    name: str, *, copies: bool
) -> Callable[
    [Callable[Concatenate["Backend", TensorQueue, Arguments], Work]],
    Callable[Concatenate["Backend", Arguments], Work],
]:
    """Orders a collective after earlier callbacks, conflicting copies and work on its streams.

    The profiler calls it `name`. The method gets a queue before its arguments, whose last must be
    its options. `copies` says that it copies even plain inputs.
    """

    def decorate(method: Any) -> Any:
        def ordered(self: "Backend", *arguments: Any, **named: Any) -> Work:
            given = [*arguments, *named.values()]
            # The inputs follow the outputs, unless the call is in place.
            inputs = given[1] if len(given) > 2 else given[0]
            reduction = getattr(given[-1], "reduceOp", None)
            is_scaled = reduction is not None and op_of(reduction) is None
            has_several = isinstance(inputs, list) and len(inputs) > 1
            queue = self._queue(given[-1], tensors_in(given))
            make = functools.partial(method, self, queue, *arguments, **named)

            def call() -> Work:
                self._copy_order.await_conflicts(given, copies=copies or is_scaled or has_several)
                return self._profile(name, inputs, make, id(self))

            return self._call_in_order(call, queue)

        return functools.wraps(method)(ordered)

    return decorate


class Backend(BackendBase):
    @_ordered("broadcast", copies=False)
    def broadcast(self, queue: TensorQueue, tensors: Tensors, opts: c10d.BroadcastOptions) -> Work:
        fixups: list[Fixup] = []
        _several.check_alike(tensors)
        if not 0 <= opts.rootTensor < len(tensors):
            raise InvalidError(f"rootTensor is {opts.rootTensor}, in a list of {len(tensors)}")
        tensor = tensors[opts.rootTensor]
        root = opts.rootRank
        values = readable(tensor) if root == self.rank() else writable(tensor, fixups)
        fixups += _several.copies_of(tensor, tensors)
        call = queue.broadcast(values, root)
        return self._collective(queue, [call], tensors, fixups)

    @_ordered("all_reduce", copies=False)
    def allreduce(self, queue: TensorQueue, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work:
        fixups: list[Fixup] = []
        tensor = _first(tensors)
        if tensor.is_sparse:
            if op_of(opts.reduceOp) != "sum":
                raise InvalidError("sparse tensors can only be reduced with SUM")
            _several.check_alike(tensors)
            calls = _sparse.all_reduce(queue, tensors, fixups)
            return self._collective(queue, calls, tensors, fixups)
        if len(tensors) > 1:
            return self._all_reduce_several(queue, tensors, opts.reduceOp)
        out = writable(tensor, fixups, read=True)
        op, values = prepare(opts.reduceOp, out)
        return self._collective(queue, [queue.all_reduce(values, op, out=out)], tensors, fixups)

    def _all_reduce_several(self, queue: TensorQueue, tensors: Tensors, reduction: Any) -> Work:
        """This rank reduces its own tensors first."""
        fixups: list[Fixup] = []
        op = checked_op(reduction, tensors[0].dtype)
        _several.check_fold(tensors, op)
        on_device = next((tensor for tensor in tensors if not tensor.is_cpu), None)
        total = _several.fold(tensors, op) if on_device is None else on_device
        out = writable(total, fixups, read=True)
        fixups += _several.copies_of(total, tensors)
        calls = []
        if on_device is not None:
            calls.append(queue.run(lambda: assign(total, _several.fold(tensors, op))))
        calls.append(queue.all_reduce(prepare(reduction, out)[1], op, out=out))
        return self._collective(queue, calls, tensors, fixups)

    allreduce_sparse = allreduce

    @_ordered("all_reduce", copies=False)
    def compressed_mean(
        self,
        queue: TensorQueue,
        residual: Tensor,
        tensor: Tensor,
        compression: str,
        opts: c10d.AllreduceOptions,
    ) -> Work:
        """An all-reduce with error feedback, which PyTorch's own calls cannot express."""
        fixups: list[Fixup] = []
        values = writable(tensor, fixups, read=True)
        queue.compress(compression)
        call = queue._all_reduce_with_feedback(values, "mean", residual)
        return self._collective(queue, [call], [tensor], fixups)

    @_ordered("all_reduce", copies=True)
    def allreduce_coalesced(
        self, queue: TensorQueue, tensors: Tensors, opts: c10d.AllreduceCoalescedOptions
    ) -> Work:
        fixups: list[Fixup] = []
        op, flat = prepare(opts.reduceOp, flat_copy(tensors, _first(tensors)))
        copy_back_blocks(flat, tensors, fixups)
        call = queue.all_reduce(flat, op)
        return self._collective(queue, [call], tensors, fixups)

    @_ordered("reduce", copies=False)
    def reduce(self, queue: TensorQueue, tensors: Tensors, opts: c10d.ReduceOptions) -> Work:
        fixups: list[Fixup] = []
        tensor = only(tensors)
        root = opts.rootRank
        is_root = root == self.rank()
        own = writable(tensor, fixups, read=True) if is_root else readable(tensor)
        op, values = prepare(opts.reduceOp, own)
        call = queue.reduce(values, root, op, out=own if is_root else None)
        return self._collective(queue, [call], tensors, fixups)

    @_ordered("all_gather", copies=False)
    def allgather(
        self,
        queue: TensorQueue,
        outputs: list[Tensors],
        inputs: Tensors,
        opts: c10d.AllgatherOptions,
    ) -> Work:
        fixups: list[Fixup] = []
        if len(inputs) > 1:
            return self._all_gather_several(queue, outputs, inputs)
        values = readable(only(inputs))
        blocks = self._blocks(only(outputs))
        out = flat_output(blocks, values, fixups)
        call = queue.all_gather(values, out, counts=_uneven(blocks))
        return self._collective(queue, [call], blocks, fixups)

    def _all_gather_several(
        self, queue: TensorQueue, outputs: list[Tensors], inputs: Tensors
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
        for alike in zip(*outputs, strict=True):
            fixups += _several.copies_of(alike[0], list(alike))
        call = queue.all_gather(values, out)
        return self._collective(queue, [call], tensors, fixups)

    @_ordered("all_gather", copies=True)
    def allgather_coalesced(
        self,
        queue: TensorQueue,
        outputs: list[Tensors],
        inputs: Tensors,
        opts: c10d.AllgatherOptions,
    ) -> Work:
        fixups: list[Fixup] = []
        sizes = _sizes(inputs)
        if any(_sizes(block) != sizes for block in self._blocks(outputs)):
            raise InvalidError(f"each rank's outputs must have the sizes of the inputs, {sizes}")
        values = flat_copy(inputs, _first(inputs))
        tensors = [tensor for block in outputs for tensor in block]
        out = flat_output(tensors, values, fixups)
        call = queue.all_gather(values, out)
        return self._collective(queue, [call], tensors, fixups)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: c10d.AllgatherOptions) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_ordered("all_gather", copies=False)
    def all_gather_single_coalesced(
        self, queue: TensorQueue, outputs: Tensors, inputs: Tensors, opts: c10d.AllgatherOptions
    ) -> Work:
        fixups: list[Fixup] = []
        self._check_pairs(outputs, inputs)
        buffers = []
        for output, input in zip(outputs, inputs, strict=True):
            out = writable(output, fixups)
            buffers.append((readable(input), out))
        return self._collective(
            queue, [queue.all_gather(*pair) for pair in buffers], outputs, fixups
        )

    @_ordered("gather", copies=False)
    def gather(
        self, queue: TensorQueue, outputs: list[Tensors], inputs: Tensors, opts: c10d.GatherOptions
    ) -> Work:
        fixups: list[Fixup] = []
        values = readable(only(inputs))
        root = opts.rootRank
        blocks = []
        out = None
        if root == self.rank():
            blocks = self._blocks(only(outputs))
            _check_even(blocks, values)
            out = flat_output(blocks, values, fixups)
        call = queue.gather(values, out, root)
        return self._collective(queue, [call], blocks, fixups)

    @_ordered("gather", copies=False)
    def gather_single(
        self, queue: TensorQueue, output: Tensor, input: Tensor, opts: c10d.GatherOptions
    ) -> Work:
        fixups: list[Fixup] = []
        out = writable(output, fixups) if opts.rootRank == self.rank() else None
        call = queue.gather(readable(input), out, opts.rootRank)
        return self._collective(queue, [call], [output], fixups)

    @_ordered("scatter", copies=True)
    def scatter(
        self, queue: TensorQueue, outputs: Tensors, inputs: list[Tensors], opts: c10d.ScatterOptions
    ) -> Work:
        fixups: list[Fixup] = []
        out = writable(only(outputs), fixups)
        root = opts.rootRank
        values = None
        if root == self.rank():
            blocks = self._blocks(only(inputs))
            _check_even(blocks, out)
            values = flat_copy(blocks, out)
        call = queue.scatter(values, out, root)
        return self._collective(queue, [call], outputs, fixups)

    @_ordered("reduce_scatter", copies=True)
    def reduce_scatter(
        self,
        queue: TensorQueue,
        outputs: Tensors,
        inputs: list[Tensors],
        opts: c10d.ReduceScatterOptions,
    ) -> Work:
        fixups: list[Fixup] = []
        out = writable(only(outputs), fixups)
        blocks = self._blocks(only(inputs))
        op, values = prepare(opts.reduceOp, flat_copy(blocks, out))
        call = queue.reduce_scatter(values, out, op, counts=_uneven(blocks))
        return self._collective(queue, [call], outputs, fixups)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_ordered("reduce_scatter", copies=False)
    def reduce_scatter_single_coalesced(
        self, queue: TensorQueue, outputs: Tensors, inputs: Tensors, opts: c10d.ReduceScatterOptions
    ) -> Work:
        fixups: list[Fixup] = []
        self._check_pairs(inputs, outputs)
        arguments = []
        for output, input in zip(outputs, inputs, strict=True):
            out = writable(output, fixups)
            op, values = prepare(opts.reduceOp, readable(input))
            arguments.append((values, out, op))
        calls = [queue.reduce_scatter(*each) for each in arguments]
        return self._collective(queue, calls, outputs, fixups)

    @_ordered("all_to_all", copies=True)
    def alltoall(
        self, queue: TensorQueue, outputs: Tensors, inputs: Tensors, opts: c10d.AllToAllOptions
    ) -> Work:
        fixups: list[Fixup] = []
        values = flat_copy(self._blocks(inputs), inputs[0])
        out = flat_output(self._blocks(outputs), values, fixups)
        call = queue.all_to_all(values, out, sends=_sizes(inputs), receives=_sizes(outputs))
        return self._collective(queue, [call], outputs, fixups)

    @_ordered("all_to_all", copies=False)
    def all_to_all_single(
        self,
        queue: TensorQueue,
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
        call = queue.all_to_all(values, out, sends=sends, receives=receives)
        return self._collective(queue, [call], [output], fixups)

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        def make() -> Work:
            tensor = only(tensors)
            values = readable(tensor)
            queue = self._messages()
            if isinstance(values, Chain):
                call = self.job.messages.send(self._group(), queue, values, to, _unsigned(tag))
            else:
                call = queue.send(capsule(values), to, _unsigned(tag))
            return self._message(call, tensor, [])

        return self._profile("send", tensors, make, None)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        def make() -> Work:
            fixups: list[Fixup] = []
            tensor = only(tensors)
            out = writable(tensor, fixups)
            queue = self._messages()
            if isinstance(out, Chain):
                call = self.job.messages.receive(self._group(), queue, out, source, _unsigned(tag))
            else:
                call = queue.receive(capsule(out), source, _unsigned(tag))
            return self._message(call, tensor, fixups)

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


def _check_even(blocks: Tensors, own: Values) -> None:
    if set(_sizes(blocks)) != {own.numel()}:
        raise InvalidError(
            f"the list's tensors have {_sizes(blocks)} elements, not {own.numel()} each"
        )


def _unsigned(tag: int) -> int:
    return tag % (1 << 64)


def backend_of(group: Any, device_type: str | None = None) -> Backend | None:
    """The group's backend for this type of device, or else for any, if that is allrail."""
    for device in group._device_types:
        if device_type in (None, device.type):
            backend = group._get_backend(device)
            if isinstance(backend := getattr(backend, "wrapped_pg", backend), Backend):
                return backend
    return None
