"""Tensors as the contiguous host memory that allrail works on."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from allrail import InvalidError
from allrail.torch._work import Step

Item = TypeVar("Item")
NUMBERS = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def refuse_device(tensor: Tensor) -> InvalidError:
    return InvalidError(
        f"allrail takes only CPU tensors, but this one is on {tensor.device}: move it with .cpu(),"
        ' or give its device another backend, as in "cpu:allrail,cuda:nccl"'
    )


def _check(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise refuse_device(tensor)
    if tensor.layout is not torch.strided:
        raise InvalidError(
            f"this tensor's layout is {tensor.layout}: allrail takes dense tensors,"
            " and sparse COO tensors in all_reduce"
        )
    if not _is_backed(tensor):
        raise InvalidError("this tensor has no storage for all its elements, as after resize_(0)")


def extent(tensor: Tensor) -> int:
    """The number of places from its first element to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _is_backed(tensor: Tensor) -> bool:
    count = extent(tensor)
    needed = (tensor.storage_offset() + count) * tensor.itemsize
    return not count or bool(needed <= tensor.untyped_storage().nbytes())


def only(tensors: Sequence[Item]) -> Item:
    """PyTorch passes lists, from the time when one process drove several devices."""
    if len(tensors) != 1:
        raise InvalidError(f"allrail takes one tensor from each rank, but got {len(tensors)}")
    return tensors[0]


def capsule(tensor: Tensor) -> object:
    """For a plain tensor. Types that allrail has no arithmetic for travel as integers."""
    # The alias keeps the storage, though the program may give the tensor another through `data`.
    tensor = tensor.detach()
    if tensor.dtype not in NUMBERS:
        tensor = tensor.view(_BITS[tensor.itemsize])
    return torch._C._to_dlpack(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether host memory holds its values, in order."""
    dense = tensor.is_cpu and tensor.layout is torch.strided
    plain = dense and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return plain and tensor.data_ptr() % tensor.itemsize == 0 and _is_backed(tensor)


def readable(tensor: Tensor) -> Tensor:
    """It, or a plain copy."""
    return tensor if is_plain(tensor) else _blank(tensor).copy_(tensor.detach())


def writable(tensor: Tensor, steps: list[Step], *, read: bool = False) -> Tensor:
    """It, or a plain stand-in that a step copies back. With `read`, that starts with its values."""
    if is_plain(tensor):
        return tensor
    stand_in = readable(tensor) if read else _blank(tensor)
    _check_distinct(tensor)
    steps.append(partial(assign, tensor, stand_in))
    return stand_in


def joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """A copy of them, end to end."""
    flat = _blank_for(tensors, like)
    for tensor, block in zip(tensors, blocks(flat, tensors), strict=True):
        block.copy_(tensor.detach())
    return flat


def parted(tensors: Sequence[Tensor], like: Tensor, steps: list[Step]) -> Tensor:
    """Room for them end to end, which a step hands out."""
    flat = _blank_for(tensors, like)
    hand_out(flat, tensors, steps)
    return flat


def hand_out(flat: Tensor, tensors: Sequence[Tensor], steps: list[Step]) -> None:
    for tensor, block in zip(tensors, blocks(flat, tensors), strict=True):
        _check_distinct(tensor)
        steps.append(partial(assign, tensor, block))


def assign(tensor: Tensor, values: Tensor) -> None:
    # It may run on any thread, whose modes need not be the caller's.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        # Like a write by the library itself, one through `data` is not seen by autograd.
        (tensor if tensor.is_sparse else tensor.data).copy_(values)


def _blank(tensor: Tensor) -> Tensor:
    _check(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _blank_for(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    for tensor in tensors:
        _check(tensor)
        if tensor.dtype != like.dtype:
            raise InvalidError(f"one call has tensors of {like.dtype} and of {tensor.dtype}")
    return torch.empty(sum(map(Tensor.numel, tensors)), dtype=like.dtype, device="cpu")


def blocks(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat`, shaped like them."""
    parts = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _check_distinct(tensor: Tensor) -> None:
    """Copying back would fail too, but only after the other ranks have had their answer."""
    expanded = any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if expanded and tensor.numel():
        raise InvalidError("an output's elements share memory, as after expand(): clone it first")
