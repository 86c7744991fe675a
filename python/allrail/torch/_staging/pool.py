"""The host memory that pieces pass through."""

import ctypes
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

import allrail
from allrail import Group, _native
from allrail.torch._staging.pieces import PIECE_BYTES


class Slot(NamedTuple):
    """Room for one piece."""

    memory: Tensor
    is_pinned: bool
    registration: _native.Registration | None


class Pool:
    """A job's idle slots.

    It never makes a group wait for a slot, since another group may hold that for a late peer. The
    pool is bounded because each group, and each direction of messages, holds four at most.
    """

    def __init__(self) -> None:
        # Calls on CPU tensors alone must not start the device's driver, as pinning does.
        self._idle: dict[bool, list[Slot]] = {True: [], False: []}
        self._may_register = True

    def take(self, group: Group, is_pinned: bool) -> Slot:
        try:
            return self._idle[is_pinned].pop()
        except IndexError:
            with torch.inference_mode(False):
                memory = torch.empty(
                    PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned
                )
            return Slot(memory, is_pinned, self._register(group, memory))

    def give_back(self, slot: Slot) -> None:
        self._idle[slot.is_pinned].append(slot)

    def clear(self) -> None:
        for slots in self._idle.values():
            slots.clear()

    def _register(self, group: Group, memory: Tensor) -> _native.Registration | None:
        if not self._may_register:
            return None
        # A tensor has no buffer protocol, and NumPy may be absent.
        buffer: Any = (ctypes.c_ubyte * memory.nbytes).from_address(memory.data_ptr())
        buffer.owner = memory
        try:
            return group._group.register(buffer)
        except allrail.Error as error:
            # Usually for lack of locked memory, which is no reason to end a job.
            self._may_register = False
            warnings.warn(f"allrail will copy device tensors once more: {error}", stacklevel=1)
            return None
