"""Cuts a call into pieces that each fit one slot of the pool. All ranks cut it alike.

Piece `k` has the `k`th stretch of every rank's block. A block's last stretch is short, or empty, so
ranks that disagree about a size also disagree about a piece. A call of one piece is the very call
that CPU tensors make.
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
# PyTorch's tags have 32 bits, so those from here on are free.
PRIVATE_TAG = 1 << 62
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

    def start(self, queue: Queue) -> Pending:
        """Queues the call, which must have no chain."""
        input = _buffer(self.input)
        output = input if self.output is self.input else _buffer(self.output)
        return queue._call(self.operation, input, output, *self[3:-1], _buffer(self.residual))


def _buffer(values: object) -> object:
    return capsule(values) if isinstance(values, Tensor) else values


class Piece(NamedTuple):
    """Elements of a call's input and output, and what queues calls on those in host memory."""

    reads: list[range]
    writes: list[range]
    start: Callable[[Tensor, Tensor], list[Pending]]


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


def fits_one_piece(operation: str, tensor: Tensor, ranks: int) -> bool:
    return tensor.numel() < piece_length(operation, tensor.dtype, ranks)


class Plan:
    """A collective's blocks on this rank."""

    def __init__(self, call: Call, rank: int, ranks: int) -> None:
        self._call = call
        self.is_in_place = call.operation in _IN_PLACE
        self.input: Values | None = call.input
        self.output: Values | None = call.output
        if call.operation == "broadcast" and call.peer == rank:
            self.input, self.output = call.output, None
        own = call.input if call.operation in ("all-gather", "gather") else call.output
        own = call.input if own is None else own
        self._dtype: torch.dtype = own.dtype
        blocks = [own.numel()] if self.is_in_place else call.counts or [own.numel()] * ranks
        match call.operation:
            case "all-gather" | "gather":
                reads, writes = [blocks[rank]], blocks
            case "scatter" | "reduce-scatter":
                reads, writes = blocks, [blocks[rank]]
            case _:
                reads, writes = blocks, call.receives or blocks
        self._reads = self._checked("input", self.input, reads)
        self._writes = self._checked("output", self.output, writes)
        self._longest = max(reads + writes)
        self._length = piece_length(call.operation, self._dtype, ranks)
        self.is_one_piece = self._longest < self._length

    def _checked(self, role: str, values: Values | None, blocks: list[int]) -> list[int]:
        """Refuses now what the native library would refuse only in a late piece, or never see."""
        if values is None:
            return []
        if values.dtype != self._dtype:
            raise InvalidError(f"one call has tensors of {self._dtype} and of {values.dtype}")
        if values.numel() != sum(blocks):
            raise InvalidError(
                f"{self._call.operation}: the {role} has {values.numel()} elements,"
                f" but needs {sum(blocks)}"
            )
        return blocks

    def shape(self) -> list[int] | None:
        """The shape that lets a mismatch name the sizes of whole tensors."""
        return None if self.is_one_piece else [self._longest]

    def transfer(self, collectives: Queue, messages: Queue) -> Transfer:
        """This may copy tensors, so the call's earlier work must be done."""
        source, target = map(self._chain, (self.input, self.output))
        if not self.is_one_piece and self._overwrites_input(source, target):
            source = Chain([each.clone() for each in source.tensors], self._dtype, source.factor)
        return Transfer(source, target, self.pieces(collectives, messages), self.is_in_place)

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

    def pieces(self, collectives: Queue, messages: Queue) -> Iterator[Piece]:
        sides = spans_of(self._reads), spans_of(self._writes)
        for offset in range(0, self._longest + 1, self._length):
            stretch = slice(offset, offset + self._length)
            reads, writes = ([block[stretch] for block in blocks] for blocks in sides)
            call = self._call._replace(
                counts=_sizes_in(stretch, self._call.counts),
                receives=_sizes_in(stretch, self._call.receives),
                residual=None if self._call.residual is None else self._call.residual[stretch],
            )
            if call.operation == "all-to-all" and offset:
                yield Piece(reads, writes, partial(self._exchange, messages, call, offset))
            else:
                yield Piece(reads, writes, partial(self._start, collectives, call))

    def _start(self, queue: Queue, call: Call, input: Tensor, output: Tensor) -> list[Pending]:
        if call.operation == "broadcast" and self._reads:
            return [call._replace(output=input).start(queue)]
        call = call._replace(
            input=input if self._reads else None, output=output if self._writes else None
        )
        return [call.start(queue)]

    def _exchange(
        self, queue: Queue, call: Call, offset: int, input: Tensor, output: Tensor
    ) -> list[Pending]:
        """A later piece of an all-to-all. Only a pair of ranks knows how many of those it has."""
        receives = zip(self._writes, output.split_with_sizes(call.receives or []), strict=True)
        sends = zip(self._reads, input.split_with_sizes(call.counts or []), strict=True)
        return [
            start(capsule(part), peer, PRIVATE_TAG)
            for start, parts in ((queue.receive, receives), (queue.send, sends))
            for peer, (total, part) in enumerate(parts)
            if offset <= total
        ]


def _sizes_in(stretch: slice, blocks: list[int] | None) -> list[int] | None:
    return blocks and [len(range(count)[stretch]) for count in blocks]


def message_pieces(chain: Chain, start: Callable[[object], Pending], is_send: bool) -> Transfer:
    """A message as shorter ones, each of which `start` queues."""
    nothing = Chain([], chain.dtype)
    length = PIECE_BYTES // chain.dtype.itemsize
    whole = range(chain.numel())
    spans = ([whole[offset : offset + length]] for offset in range(0, len(whole) + 1, length))
    if is_send:
        pieces = (Piece(span, [], lambda input, _: [start(capsule(input))]) for span in spans)
        return Transfer(chain, nothing, pieces)
    pieces = (Piece([], span, lambda _, output: [start(capsule(output))]) for span in spans)
    return Transfer(nothing, chain, pieces)
