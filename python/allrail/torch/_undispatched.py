"""The process group for a PyTorch whose dispatcher cannot call a backend in Python."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import is_fake

from allrail import InvalidError
from allrail.torch._backend import Backend
from allrail.torch._buffers import tensors_in
from allrail.torch._versions import method_name

# For each method: its options, and the number of lists around each of its tensor arguments.
_SIGNATURES: dict[str, tuple[type | None, list[int]]] = {
    "all_gather_single": (c10d.AllgatherOptions, [0, 0]),
    "all_gather_single_coalesced": (c10d.AllgatherOptions, [1, 1]),
    "all_to_all_single": (c10d.AllToAllOptions, [0, 0]),
    "allgather": (c10d.AllgatherOptions, [2, 1]),
    "allgather_coalesced": (c10d.AllgatherOptions, [2, 1]),
    "allreduce": (c10d.AllreduceOptions, [1]),
    "allreduce_coalesced": (c10d.AllreduceCoalescedOptions, [1]),
    "alltoall": (c10d.AllToAllOptions, [1, 1]),
    "barrier": (c10d.BarrierOptions, []),
    "broadcast": (c10d.BroadcastOptions, [1]),
    "gather": (c10d.GatherOptions, [2, 1]),
    "recv": (None, [1]),
    "recv_anysource": (None, [1]),
    "reduce": (c10d.ReduceOptions, [1]),
    "reduce_scatter": (c10d.ReduceScatterOptions, [1, 2]),
    "reduce_scatter_single": (c10d.ReduceScatterOptions, [0, 0]),
    "reduce_scatter_single_coalesced": (c10d.ReduceScatterOptions, [1, 1]),
    "scatter": (c10d.ScatterOptions, [1, 2]),
    "send": (None, [1]),
}
# In every signature, a parameter whose name has one of these parts comes after those that do not.
_KEYWORD_ORDER = ("tag", "Rank", "sizes", "input")
_PROXY = torch._C._TorchDispatchModeKey.PROXY


class UndispatchedGroup(dist.ProcessGroup):
    """Calls the backend itself, and so does for it what the dispatcher and PyTorch's group do."""

    _backend: Backend

    def __init__(self, store: c10d.Store, rank: int, size: int) -> None:
        # The constructor that takes a store does not work for a subclass.
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self._name = ""
        self._own_devices: set[str] = set()
        # Takes the calls on fake tensors, and on those of other devices' backends.
        self._dispatching = dist.ProcessGroup(store, rank, size)

    def add_backend(self, device: torch.device, kind: Any, backend: Any) -> None:
        if backend is self._backend:
            # With no backend, a call that bypasses this class raises an error.
            self._register_backend(device, kind, None)
            self._own_devices.add(device.type)
        else:
            self._register_backend(device, kind, backend)
            self._dispatching._register_backend(device, kind, backend)

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend if device.type in self._own_devices else super()._get_backend(device)

    def get_group_store(self) -> c10d.Store:
        return self._dispatching.get_group_store()

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._backend.monitored_barrier(_options(c10d.BarrierOptions, [timeout]))

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def shutdown(self) -> None:
        self._backend.shutdown()
        self._dispatching.shutdown()

    def abort(self) -> None:
        self._backend.abort()
        self._dispatching.abort()


def _method(name: str, options: type | None, depths: list[int]) -> Callable[..., Any]:
    """Takes each form of a call that PyTorch's own method does, such as `reduce(tensor, root)`."""

    def call(self: UndispatchedGroup, *arguments: Any, **named: Any) -> Any:
        order = sorted(named, key=lambda key: [part in key for part in _KEYWORD_ORDER])
        given = [*arguments, *(named[key] for key in order)]
        devices = {device.type for device in self._dispatching._device_types}
        if any(
            is_fake(each) or each.device.type in {"meta", *devices} for each in tensors_in(given)
        ):
            return getattr(self._dispatching, method_name(name))(*arguments, **named)
        if torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY) is not None:
            raise InvalidError("tracing a collective on real tensors needs PyTorch 2.14 or later")
        if options is not None:
            buffers = [each for each in given if isinstance(each, Tensor | list | tuple)]
            rest = [each for each in given if not isinstance(each, Tensor | list | tuple)]
            given = [*buffers, _options(options, rest)]
        given[: len(depths)] = map(_nested, given, depths)
        return getattr(self._backend, name)(*given)

    return call


def _options(kind: type, values: list[Any]) -> Any:
    """The options among `values`, or else options made of the root, reduction and timeout there."""
    opts = kind()
    for value in values:
        if isinstance(value, kind):
            return value
        if isinstance(value, timedelta):
            opts.timeout = value
        elif isinstance(value, int):
            opts.rootRank = value
        elif value is not None:
            opts.reduceOp = value
    return opts


def _nested(value: Any, depth: int) -> Any:
    """`value`, in as many more lists as it takes to put its tensors at this depth."""
    if isinstance(value, Tensor):
        return _nested([value], depth) if depth else value
    items = list(value)
    if depth < 2:
        return items
    return [items] if items and isinstance(items[0], Tensor) else [list(each) for each in items]


for _name, _signature in _SIGNATURES.items():
    setattr(UndispatchedGroup, _name, _method(_name, *_signature))
