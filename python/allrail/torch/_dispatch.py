"""Passes calls through PyTorch's dispatcher, and returns allrail's own handles for them.

PyTorch wraps a Python backend's handle in one that forwards only `wait` and `get_future`. That
breaks `is_completed` and receiving from any rank. Calls must still pass the dispatcher, for the
profiler, hooks and tensor subclasses.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from allrail.torch._backend import Backend
from allrail.torch._buffers import check_device, tensors_in
from allrail.torch._layout import keeping_lazy_views


def _unwrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `method` return the backend's handle instead of PyTorch's wrapper."""

    @functools.wraps(method)
    def call(self: "DispatchingGroup", *arguments: Any, **named: Any) -> Any:
        latest = self._backend.latest
        latest.work = None
        try:
            # An output that was replaced with a copy would never get its result.
            with keeping_lazy_views():
                wrapper = method(self, *arguments, **named)
        except RuntimeError:
            # PyTorch's own error for a device with no backend gives no advice.
            for tensor in tensors_in([*arguments, *named.values()]):
                check_device(tensor)
            raise
        # The backend has made no handle if PyTorch only traced the call.
        return wrapper if latest.work is None else latest.work()

    return call


class DispatchingGroup(dist.ProcessGroup):
    """Overrides each call of PyTorch's process group.

    The methods cannot share one function. pybind11 recognises a call of the base class by the name
    of the calling function, and under any other name it would call the override again.
    """

    _backend: Backend

    def add_backend(self, device: torch.device, kind: Any, backend: Any) -> None:
        self._register_backend(device, kind, backend)

    @_unwrapped
    def all_gather_single(self, *arguments: Any, **named: Any) -> Any:
        return super().all_gather_single(*arguments, **named)

    @_unwrapped
    def all_gather_single_coalesced(self, *arguments: Any, **named: Any) -> Any:
        return super().all_gather_single_coalesced(*arguments, **named)

    @_unwrapped
    def all_to_all_single(self, *arguments: Any, **named: Any) -> Any:
        return super().all_to_all_single(*arguments, **named)

    @_unwrapped
    def allgather(self, *arguments: Any, **named: Any) -> Any:
        return super().allgather(*arguments, **named)

    @_unwrapped
    def allgather_coalesced(self, *arguments: Any, **named: Any) -> Any:
        return super().allgather_coalesced(*arguments, **named)

    @_unwrapped
    def allreduce(self, *arguments: Any, **named: Any) -> Any:
        return super().allreduce(*arguments, **named)

    @_unwrapped
    def allreduce_coalesced(self, *arguments: Any, **named: Any) -> Any:
        return super().allreduce_coalesced(*arguments, **named)

    @_unwrapped
    def alltoall(self, *arguments: Any, **named: Any) -> Any:
        return super().alltoall(*arguments, **named)

    @_unwrapped
    def barrier(self, *arguments: Any, **named: Any) -> Any:
        return super().barrier(*arguments, **named)

    @_unwrapped
    def broadcast(self, *arguments: Any, **named: Any) -> Any:
        return super().broadcast(*arguments, **named)

    @_unwrapped
    def gather(self, *arguments: Any, **named: Any) -> Any:
        return super().gather(*arguments, **named)

    @_unwrapped
    def recv(self, *arguments: Any, **named: Any) -> Any:
        return super().recv(*arguments, **named)

    @_unwrapped
    def recv_anysource(self, *arguments: Any, **named: Any) -> Any:
        return super().recv_anysource(*arguments, **named)

    @_unwrapped
    def reduce(self, *arguments: Any, **named: Any) -> Any:
        return super().reduce(*arguments, **named)

    @_unwrapped
    def reduce_scatter(self, *arguments: Any, **named: Any) -> Any:
        return super().reduce_scatter(*arguments, **named)

    @_unwrapped
    def reduce_scatter_single(self, *arguments: Any, **named: Any) -> Any:
        return super().reduce_scatter_single(*arguments, **named)

    @_unwrapped
    def reduce_scatter_single_coalesced(self, *arguments: Any, **named: Any) -> Any:
        return super().reduce_scatter_single_coalesced(*arguments, **named)

    @_unwrapped
    def scatter(self, *arguments: Any, **named: Any) -> Any:
        return super().scatter(*arguments, **named)

    @_unwrapped
    def send(self, *arguments: Any, **named: Any) -> Any:
        return super().send(*arguments, **named)
