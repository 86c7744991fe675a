"""Calls on several tensors from each rank, as Gloo takes them."""

import functools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from allrail import InvalidError, Op
from allrail.torch._buffers import assign, check_output
from allrail.torch._work import Fixup

_FOLDS: dict[Op, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def check_alike(tensors: list[Tensor]) -> None:
    forms = {(tensor.dtype, tuple(tensor.shape), tensor.layout) for tensor in tensors}
    if len(forms) != 1:
        raise InvalidError("a call needs at least one tensor, and all of one type and shape")


def check_fold(tensors: list[Tensor], op: Op) -> None:
    check_alike(tensors)
    is_float = tensors[0].is_floating_point() or tensors[0].is_complex()
    if op in (("and", "or", "xor") if is_float else ("mean",)):
        raise InvalidError(f"allrail cannot take the {op} of several tensors of {tensors[0].dtype}")


def fold(tensors: list[Tensor], op: Op) -> Tensor:
    """A new tensor with the reduction of this rank's tensors, of which there are at least two."""
    total = functools.reduce(_FOLDS[op], (each.detach().to(tensors[0].device) for each in tensors))
    return total / len(tensors) if op == "mean" else total


def copies_of(result: Tensor, tensors: list[Tensor]) -> list[Fixup]:
    """The fixups that copy `result` into each of the other tensors."""
    others = [tensor for tensor in tensors if tensor is not result]
    for tensor in others:
        if not tensor.is_sparse:
            check_output(tensor)
    return [partial(assign, tensor, result) for tensor in others]
