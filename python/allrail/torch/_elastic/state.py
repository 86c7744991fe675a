"""Shares `state_dict`s through a handover, with no second copy of their tensors.

Each tensor travels as a buffer of its own. The rest is an outline, which `torch.save` encodes and
PyTorch's restricted loader reads. So no class that the program has not allowed is ever built.
"""

import copy
import hashlib
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from allrail import Handover, InvalidError
from allrail.torch._buffers import assign, capsule, is_plain, on_host

_OUTLINE = "allrail/outline"
# The key of a dictionary that stands for a NumPy value in the outline.
_NUMPY = "allrail/numpy"
_MAX_NAME_BYTES = 256


def share_tensor(handover: Handover, name: str, tensor: Tensor) -> None:
    if len(name.encode()) > _MAX_NAME_BYTES:
        name = hashlib.sha256(name.encode()).hexdigest()
    plain = on_host(tensor.detach())
    handover.share(name, capsule(plain))
    if handover.is_receiver and not is_plain(tensor):
        assign(tensor, plain)


def share_states(handover: Handover, own: dict[str, Any]) -> dict[str, Any] | None:
    """Sends `own`. A receiver gets the sender's states, in its own tensors wherever they fit."""
    states = None
    if handover.is_receiver:
        states, tensors = _fill(_decode(handover.share_bytes(_OUTLINE)), own)
    else:
        outline, tensors = _split(own)
        handover.share_bytes(_OUTLINE, _encode(outline))
    # Equal dictionaries may differ in order from one sender to the next.
    for name in sorted(tensors):
        share_tensor(handover, name, tensors[name])
    return states


def check_states(states: dict[str, Any]) -> None:
    """Fails now if a new member would be unable to load these states."""
    _decode(_encode(_split(states)[0]))


def _encode(outline: object) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(outline, file)
    except (pickle.PicklingError, AttributeError, TypeError) as cause:
        raise InvalidError(f"the job's state cannot be saved: {cause}") from cause
    return file.getvalue()


def _decode(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError as cause:
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        raise InvalidError(
            f"the job's state holds {', '.join(classes) or 'an object'}, which allrail does not"
            " unpickle: keep only tensors and plain values in a state_dict, or allow the class"
            " with torch.serialization.add_safe_globals"
        ) from cause


def _split(states: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """The outline, in which a meta tensor stands for each tensor, and the tensors by name."""
    tensors = {}
    numpy = sys.modules.get("numpy")

    def replace(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout is torch.strided and value.dim():
            tensors[name] = value
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        if isinstance(value, Tensor):
            # The receiver may not have the sender's device.
            return value.cpu()
        is_numpy = numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)
        if is_numpy and value.dtype.kind in "biufc":
            # The type is kept, since arithmetic on a Python number would round differently.
            is_scalar = not isinstance(value, sys.modules["numpy"].ndarray)
            return {_NUMPY: (value.tolist(), value.dtype.str, value.shape, is_scalar)}
        return value

    return _map(states, "", replace), tensors


def _fill(outline: Any, own: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """The inverse of `_split`, with tensors that have yet to be overwritten.

    A tensor is on the device of its namesake in `own`, or else on the CPU.
    """
    tensors = {}
    leaves: dict[str, Any] = {}
    _map(own, "", leaves.setdefault)

    def replace(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            known = leaves.get(name)
            device = known.device if isinstance(known, Tensor) else "cpu"
            if not value.is_meta:
                return value.to(device)
            if not isinstance(known, Tensor) or _form(known) != _form(value):
                known = torch.empty_like(value, device=device)
            tensors[name] = known
            return known
        if isinstance(value, dict):
            import numpy

            values, dtype, shape, is_scalar = value[_NUMPY]
            array = numpy.array(values, dtype).reshape(shape)
            return array[()] if is_scalar else array
        return value

    return _map(outline, "", replace), tensors


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.layout


def _map(value: Any, name: str, replace: Callable[[str, Any], Any]) -> Any:
    """A copy of nested containers, with each leaf replaced. A leaf's name is its path."""
    prefix = f"{name}/" if name else ""
    if isinstance(value, dict) and _NUMPY not in value:
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = _map(item, f"{prefix}{key}", replace)
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_map(item, f"{prefix}{i}", replace) for i, item in enumerate(value))
    return replace(name, value)
