"""How a tensor's elements lie in memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

_LAZY_VIEWS = torch.DispatchKeySet(torch.DispatchKey.Negative).add(torch.DispatchKey.Conjugate)


def keeping_lazy_views() -> AbstractContextManager[None]:
    """Stops PyTorch's dispatcher from replacing a negated or conjugated view with a copy."""
    return torch._C._ExcludeDispatchKeyGuard(_LAZY_VIEWS)


@contextmanager
def resolving_lazy_views() -> Iterator[None]:
    """Undoes `keeping_lazy_views`, under which arithmetic would ignore a view's sign."""
    exclude = torch._C._SetExcludeDispatchKeyGuard
    with exclude(torch.DispatchKey.Negative, False), exclude(torch.DispatchKey.Conjugate, False):
        yield


def extent(tensor: Tensor) -> int:
    """The distance from the tensor's first element to its last, in elements, inclusive."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def address_range(tensor: Tensor) -> range:
    """The tensor's address range. A sparse tensor has none, so its identity stands in."""
    if tensor.layout is not torch.strided:
        return range(tensor._cdata, tensor._cdata + 1)
    start = tensor.data_ptr()
    return range(start, start + extent(tensor) * tensor.itemsize)
