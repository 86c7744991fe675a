"""Tensors as what a call works on: contiguous host memory, or chains of device tensors."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from allrail import InvalidError, _native
from allrail.torch._layout import extent
from allrail.torch._staging.chain import Chain
from allrail.torch._staging.devices import is_on_accelerator
from allrail.torch._work import Fixup

Item = TypeVar("Item")
NUMERIC_DTYPES = {getattr(torch, name) for name in _native.dtypes() if hasattr(torch, name)}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
Values = Tensor | Chain
"""A plain tensor, or tensors of which at least one is on an accelerator."""


def check_device(tensor: Tensor) -> None:
    if not (tensor.is_cpu or is_on_accelerator(tensor)):
        raise InvalidError(
            f"allrail takes tensors on the CPU or on PyTorch's accelerator, not on {tensor.device}"
        )


def _check(tensor: Tensor) -> None:
    check_device(tensor)
    if tensor.layout is not torch.strided:
        raise InvalidError(
            f"this tensor's layout is {tensor.layout}: allrail takes dense tensors,"
            " and sparse COO tensors in all_reduce"
        )
    if not _has_storage(tensor):
        raise InvalidError("this tensor has no storage for all its elements, as after resize_(0)")


def _has_storage(tensor: Tensor) -> bool:
    count = extent(tensor)
    needed = (tensor.storage_offset() + count) * tensor.itemsize
    return not count or bool(needed <= tensor.untyped_storage().nbytes())


def tensors_in(arguments: Iterable[object]) -> Iterator[Tensor]:
    """The tensors among a call's arguments, and in their lists."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from tensors_in(argument)


def only(tensors: Sequence[Item]) -> Item:
    """The list's only item, in a call for which Gloo takes no more either."""
    if len(tensors) != 1:
        raise InvalidError(f"this call takes one tensor from each rank, but got {len(tensors)}")
    return tensors[0]


def capsule(tensor: Tensor) -> object:
    """A DLPack capsule of a plain tensor. Types without arithmetic are viewed as integers."""
    # The alias keeps the storage, though the program may give the tensor another through `data`.
    tensor = tensor.detach()
    if tensor.dtype not in NUMERIC_DTYPES:
        tensor = tensor.view(_BITS[tensor.itemsize])
    return torch._C._to_dlpack(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is plain: its values lie in host memory, aligned and in order."""
    # A subclass that takes part in dispatching may keep its values elsewhere.
    is_wrapper = tensor._python_dispatch  # type: ignore[attr-defined]
    dense = tensor.is_cpu and tensor.layout is torch.strided and not is_wrapper
    plain = dense and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return plain and tensor.data_ptr() % tensor.itemsize == 0 and _has_storage(tensor)


def on_host(tensor: Tensor) -> Tensor:
    """The tensor if it is plain, or else a plain copy."""
    return tensor if is_plain(tensor) else _empty_like(tensor).copy_(tensor.detach())


def readable(tensor: Tensor) -> Values:
    return on_host(tensor) if tensor.is_cpu else _chain([tensor], tensor)


def writable(tensor: Tensor, fixups: list[Fixup], *, read: bool = False) -> Values:
    """A CPU tensor that is not plain gives a plain buffer, which a fixup copies back.

    With `read`, that buffer starts with the tensor's values.
    """
    if is_plain(tensor):
        return tensor
    stand_in = readable(tensor) if read or not tensor.is_cpu else _empty_like(tensor)
    copy_back_blocks(stand_in, [tensor], fixups)
    return stand_in


def flat_copy(tensors: Sequence[Tensor], like: Values) -> Values:
    """The tensors' values, end to end."""
    flat = _flat(tensors, like)
    if isinstance(flat, Tensor):
        for tensor, block in zip(tensors, _blocks(flat, tensors), strict=True):
            block.copy_(tensor.detach())
    return flat


def flat_output(tensors: Sequence[Tensor], like: Values, fixups: list[Fixup]) -> Values:
    """A flat output buffer, whose values reach the tensors."""
    flat = _flat(tensors, like)
    copy_back_blocks(flat, tensors, fixups)
    return flat


def copy_back_blocks(flat: Values, tensors: Sequence[Tensor], fixups: list[Fixup]) -> None:
    """A chain needs no fixup, since it is made of the tensors themselves."""
    for tensor in tensors:
        check_output(tensor)
    if isinstance(flat, Tensor):
        blocks = _blocks(flat.view(-1), tensors)
        fixups += [partial(assign, *pair) for pair in zip(tensors, blocks, strict=True)]


def assign(tensor: Tensor, values: Tensor) -> None:
    # This may run on any thread, whose autograd modes can differ from the caller's.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        # Writing through `data` hides the write from autograd, like those of the native library.
        (tensor if tensor.is_sparse else tensor.data).copy_(values)


def _empty_like(tensor: Tensor) -> Tensor:
    _check(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _flat(tensors: Sequence[Tensor], like: Values) -> Values:
    if not all(tensor.is_cpu for tensor in tensors):
        return _chain(tensors, like)
    _check_all(tensors, like)
    return torch.empty(sum(map(Tensor.numel, tensors)), dtype=like.dtype, device="cpu")


def _chain(tensors: Sequence[Tensor], like: Values) -> Chain:
    _check_all(tensors, like)
    return Chain(tensors, like.dtype)


def _check_all(tensors: Sequence[Tensor], like: Values) -> None:
    for tensor in tensors:
        _check(tensor)
        if tensor.dtype != like.dtype:
            raise InvalidError(f"one call has tensors of {like.dtype} and of {tensor.dtype}")


def _blocks(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of `flat`, shaped like `tensors`."""
    parts = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def check_output(tensor: Tensor) -> None:
    """Refuses an expanded output early. Copying back would fail only after the collective."""
    expanded = any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if expanded and tensor.numel():
        raise InvalidError("an output's elements share memory, as after expand(): clone it first")
