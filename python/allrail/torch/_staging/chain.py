"""Tensors of any strides as one flat buffer, with no copy of them."""

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from allrail.torch._layout import address_range


class Chain:
    """Tensors end to end. With a `factor`, a call reduces their values multiplied by that."""

    def __init__(
        self, tensors: Sequence[Tensor], dtype: torch.dtype, factor: float | Tensor | None = None
    ) -> None:
        # An alias keeps the storage, and hides writes from autograd as the native library's are.
        self.tensors = [tensor.data for tensor in tensors]
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.dtype = dtype
        self.factor = factor
        self._starts = list(itertools.accumulate(map(Tensor.numel, tensors), initial=0))

    def numel(self) -> int:
        return self._starts[-1]

    def views(self, spans: Sequence[range]) -> Iterator[Tensor]:
        """Views that have the elements of `spans`, in order."""
        for span in _joined(spans):
            for tensor, start, stop in self._parts(span):
                yield from _views(tensor, start, stop)

    def placements(self, blocks: Sequence[int]) -> Iterator[tuple[range, Hashable]]:
        """Ranges of addresses, each with a key for the offsets of its elements in their blocks."""
        for tensor, start in zip(self.tensors, self._starts, strict=False):
            if tensor.numel() and not tensor.is_contiguous():
                key = tensor.data_ptr(), tensor.shape, tensor.stride(), start, tuple(blocks)
                yield address_range(tensor), key
        for block in spans_of(blocks):
            offset = 0
            for tensor, start, stop in self._parts(block):
                if tensor.is_contiguous():
                    addresses = address_range(tensor.view(-1)[start:stop])
                    yield addresses, addresses.start - offset * tensor.itemsize
                offset += stop - start

    def _parts(self, span: range) -> Iterator[tuple[Tensor, int, int]]:
        """Each tensor that has some of `span`, and where that starts and stops within it."""
        for index in range(bisect.bisect_right(self._starts, span.start) - 1, len(self.tensors)):
            first = self._starts[index]
            if first >= span.stop:
                return
            start = max(span.start - first, 0)
            stop = min(span.stop, self._starts[index + 1]) - first
            if self.tensors[index].data_ptr() != self._addresses[index]:
                raise RuntimeError("a tensor's storage was resized before its call had ended")
            if start < stop:
                yield self.tensors[index], start, stop


def spans_of(blocks: Sequence[int]) -> list[range]:
    """Where blocks of these sizes lie, end to end."""
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(blocks, initial=0))]


def _joined(spans: Sequence[range]) -> list[range]:
    joined: list[range] = []
    for span in filter(None, spans):
        if joined and joined[-1].stop == span.start:
            span = range(joined.pop().start, span.stop)
        joined.append(span)
    return joined


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views of the elements from `start` to `stop`, counted in row-major order."""
    if stop - start == tensor.numel():
        yield tensor
    elif tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
    else:
        width = tensor.numel() // len(tensor)
        while start < stop:
            row, column = divmod(start, width)
            if column == 0 and (rows := (stop - start) // width):
                yield tensor[row : row + rows]
                start += rows * width
            else:
                count = min(width - column, stop - start)
                yield from _views(tensor[row], column, column + count)
                start += count
