"""The process group of which allrail is the only backend."""

import array
import os
import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _create_process_group_wrapper

from allrail import InvalidError
from allrail.torch import _versions
from allrail.torch._backend import Backend, backend_of
from allrail.torch._options import settings_of
from allrail.torch._shortcut import ShortcutGroup
from allrail.torch._staging.devices import accelerator

_CPU = torch.device("cpu")
_FLIGHT_RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def default_backend() -> Backend | None:
    """The default group's allrail backend, if it has one."""
    return backend_of(dist.group.WORLD) if dist.group.WORLD else None


def allocate(shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A tensor of zeros from which large calls can send without a copy.

    On shared memory, only tensors of over 32 MiB avoid the copy. The default group must have
    allrail as a backend. A forked child shares the tensor's memory with its parent.
    """
    if (backend := default_backend()) is None:
        raise InvalidError('allocate needs init_process_group("allrail") first')
    size = torch.empty(shape, dtype=dtype, device="meta")
    memory = backend.job.world.allocate(size.nbytes or dtype.itemsize, "uint8")
    return torch.frombuffer(memory, dtype=dtype)[: size.numel()].view(size.shape)


class ProcessGroup(ShortcutGroup):
    """A group that has allrail as its only backend, or in Gloo's place."""

    def __init__(self, backend: Backend, store: c10d.Store, name: str) -> None:
        rank = backend.rank()
        size = backend.size()
        super().__init__(store, rank, size)
        self._backend = backend
        self._store = store
        self._checked = False
        registered: Any = backend
        is_debugged = c10d.get_debug_level() == c10d.DebugLevel.DETAIL and dist.is_gloo_available()
        if is_debugged and _versions.HAS_PYTHON_BACKENDS:
            self._checked = True
            # PyTorch adds these checks only to groups that it builds itself.
            registered = _create_process_group_wrapper(
                backend, name, c10d.PrefixStore("cpu/", store), rank, size, backend.timeout
            )
        self.add_backend(_CPU, self.BackendType.CUSTOM, registered)
        self._set_default_backend(self.BackendType.CUSTOM)
        if backend.replaces_gloo:
            self._keep_gloo_for_gpus()
        else:
            backend.takes_all_devices = True
            if (device := accelerator()) is not None:
                self.add_backend(device, self.BackendType.CUSTOM, registered)
        self._set_group_name(name)  # type: ignore[arg-type]
        if _versions.HAS_PYTHON_BACKENDS:
            self._checked |= os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
            self._feed_flight_recorder()

    def _keep_gloo_for_gpus(self) -> None:
        """Gloo takes CUDA tensors too. All ranks must start it, even if only one has a GPU."""
        shared = array.array("q", [torch.cuda.device_count(), secrets.randbits(63)])
        self._backend._group().all_reduce(shared, "max")
        gpus, nonce = shared
        if gpus:
            # The store may hold the addresses of an earlier attempt.
            store = c10d.PrefixStore(f"cuda/{nonce}/", self._store)
            gloo = c10d.ProcessGroupGloo(store, self.rank(), self.size(), self._backend.timeout)
            self.add_backend(torch.device("cuda"), self.BackendType.GLOO, gloo)

    def _feed_flight_recorder(self) -> None:
        """PyTorch's recorder sees only dispatched calls, which are slower, so it is optional."""
        if int(next(filter(None, map(os.environ.get, _FLIGHT_RECORDER_SIZES)), "0")) > 0:
            self._checked = True
            if not _versions.ATTACHES_FLIGHT_RECORDER:
                self._recorder = c10d.FlightRecorderHook.attach(self)

    def getBackendName(self) -> str:
        # PyTorch's C++ code would take a group called "gloo" for one of Gloo's class.
        return "allrail"

    def name(self) -> str:
        return self._backend.label

    _get_backend_name = name

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        """PyTorch's own method would return a group of its own class."""
        name = group_name or f"{self.group_name}:split:{ranks}"
        store = c10d.PrefixStore(f"{name}/", self._store)
        if (backend := self._backend.part(store, ranks, timeout, settings_of(opts))) is None:
            return None
        group = ProcessGroup(backend, store, name)
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group

    def register_pre_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        self._checked = True
        super().register_pre_hook(hook_id, hook)

    def register_post_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        self._checked = True
        super().register_post_hook(hook_id, hook)
