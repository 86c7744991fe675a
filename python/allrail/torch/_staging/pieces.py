"""Cuts a call into pieces that each fit one slot of the pool. All ranks cut it alike.

Piece `k` has the `k`th stretch of every rank's block. A call of one piece is the very call that CPU
tensors make.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from allrail import InvalidError, Op, Pending, Queue
from allrail.torch._buffers import Values, capsule
from allrail.torch._staging.chain import Chain, spans_of

PIECE_BYTES = 8 << 20
_IN_PLACE = ("all-reduce", "reduce", "broadcast")


class Call(NamedTuple):
    """The arguments of a native call. Its buffers may also be plain tensors, or chains."""

    operation: str
    input: Any = None
    output: Any = None
    op: Op = "sum"
    peer: int | None = None
    counts: list[int] | None = None
    receives: list[int] | None = None
    tag: int = 0
    residual: Any = None

    def with_aliases(self) -> "Call":
        """The same call for later, when the program may have given its tensors other data."""
        input = _alias(self.input)
        output = input if self.output is self.input else _alias(self.output)
        return self._replace(input=input, output=output)

    def start(self, queue: Queue) -> Pending:
        """Queues the call, which must have no chain."""
        input = _buffer(self.input)
        output = input if self.output is self.input else _buffer(self.output)
        return queue._call(self.operation, input, output, *self[3:-1], _buffer(self.residual))


def _alias(values: object) -> object:
    return values.detach() if isinstance(values, Tensor) else values


def _buffer(values: object) -> object:
    return capsule(values) if isinstance(values, Tensor) else values


class Piece(NamedTuple):
    """Elements of a call's input and output, and what queues a call on those in host memory."""

    reads: list[range]
    writes: list[range]
    start: Callable[[Tensor, Tensor], Pending]


class Transfer(NamedTuple):
    source: Chain
    target: Chain
    pieces: Iterable[Piece]
    # Whether a piece's result may replace its input.
    is_in_place: bool = False


def piece_length(operation: str, dtype: torch.dtype, ranks: int) -> int:
    """The most elements that a piece has of any one block."""
    blocks = 1 if operation in _IN_PLACE else 2 * ranks if operation == "all-to-all" else ranks + 1
    return max(PIECE_BYTES // (dtype.itemsize * blocks), 1)


def is_one_piece(operation: str, tensor: Tensor, ranks: int) -> bool:
    """Whether a call with no tensor longer than this is sure to be one piece."""
    return _is_one_piece(operation, tensor.numel(), piece_length(operation, tensor.dtype, ranks))


def _is_one_piece(operation: str, longest: int, length: int) -> bool:
    # In an all-to-all, other pairs of ranks may exchange more than this rank knows.
    return longest <= length and operation != "all-to-all"


class Plan:
    """A collective's blocks on this rank."""

    def __init__(self, call: Call, rank: int, ranks: int) -> None:
        self.call = call
        self._is_in_place = call.operation in _IN_PLACE
        self._input: Values | None = call.input
        self._output: Values | None = call.output
        if call.operation == "broadcast" and call.peer == rank:
            self._input, self._output = call.output, None
        own = call.input if call.operation in ("all-gather", "gather") else call.output
        own = call.input if own is None else own
        self._dtype: torch.dtype = own.dtype
        blocks = [own.numel()] if self._is_in_place else call.counts or [own.numel()] * ranks
        match call.operation:
            case "all-gather" | "gather":
                reads, writes = [blocks[rank]], blocks
            case "scatter" | "reduce-scatter":
                reads, writes = blocks, [blocks[rank]]
            case _:
                reads, writes = blocks, call.receives or blocks
        self._reads = self._checked("input", self._input, reads)
        self._writes = self._checked("output", self._output, writes)
        self.longest = max(reads + writes)
        self._length = piece_length(call.operation, self._dtype, ranks)
        self.is_one_piece = _is_one_piece(call.operation, self.longest, self._length)

    def _checked(self, role: str, values: Values | None, blocks: list[int]) -> list[int]:
        """Refuses now what the native library would refuse only in a late piece, or never see."""
        if values is None:
            return []
        if values.dtype != self._dtype:
            raise InvalidError(f"one call has tensors of {self._dtype} and of {values.dtype}")
        if values.numel() != sum(blocks):
            raise InvalidError(
                f"{self.call.operation}: the {role} has {values.numel()} elements,"
                f" but needs {sum(blocks)}"
            )
        return blocks

    def transfer(self, queue: Queue, longest: int) -> Transfer:
        """`longest` is the longest block of any rank. This may copy tensors on their devices."""
        source, target = map(self._chain, (self._input, self._output))
        if longest > self._length and self._overwrites_input(source, target):
            source = Chain([each.clone() for each in source.tensors], self._dtype, source.factor)
        return Transfer(source, target, self._pieces(queue, longest), self._is_in_place)

    def _chain(self, values: Values | None) -> Chain:
        if isinstance(values, Chain):
            return values
        return Chain([] if values is None else [values], self._dtype)

    def _overwrites_input(self, source: Chain, target: Chain) -> bool:
        """Whether a piece may write what a later one reads. Usual calls in place do not."""
        if not self._reads or not self._writes:
            return False
        placements = [*source.placements(self._reads), *target.placements(self._writes)]
        placements.sort(key=lambda placement: placement[0].start)
        end, latest = 0, None
        for addresses, key in placements:
            if addresses.start < end and key != latest:
                return True
            end, latest = max(end, addresses.stop), key
        return False

    def _pieces(self, queue: Queue, longest: int) -> Iterator[Piece]:
        sides = spans_of(self._reads), spans_of(self._writes)
        for stretch in _stretches(longest, self._length):
            reads, writes = ([block[stretch] for block in blocks] for blocks in sides)
            yield Piece(reads, writes, partial(self._start, queue, stretch))

    def _start(self, queue: Queue, stretch: slice, input: Tensor, output: Tensor) -> Pending:
        call = self.call
        return call._replace(
            input=None if call.input is None else input,
            output=None if call.output is None else output,
            counts=_sizes_in(stretch, call.counts),
            receives=_sizes_in(stretch, call.receives),
            residual=None if call.residual is None else call.residual[stretch],
        ).start(queue)


def _stretches(count: int, length: int) -> Iterator[slice]:
    """An empty call still has a piece, which the other ranks wait for."""
    return (slice(start, start + length) for start in range(0, count or 1, length))


def _sizes_in(stretch: slice, blocks: list[int] | None) -> list[int] | None:
    return blocks and [len(range(count)[stretch]) for count in blocks]


def message_pieces(chain: Chain, start: Callable[[object], Pending], is_send: bool) -> Transfer:
    """A message as shorter ones, each of which `start` queues."""
    nothing = Chain([], chain.dtype)
    whole = range(chain.numel())
    spans = ([whole[part]] for part in _stretches(len(whole), PIECE_BYTES // chain.dtype.itemsize))
    if is_send:
        pieces = (Piece(span, [], lambda input, _: start(capsule(input))) for span in spans)
        return Transfer(chain, nothing, pieces)
    pieces = (Piece([], span, lambda _, output: start(capsule(output))) for span in spans)
    return Transfer(nothing, chain, pieces)
