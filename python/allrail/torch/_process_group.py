"""Builds what `init_process_group` and `new_group` ask for."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _create_process_group_wrapper

from allrail import InvalidError
from allrail.torch._backend import Backend
from allrail.torch._job import TorchJob
from allrail.torch._shortcut import ShortcutGroup

_CPU = torch.device("cpu")


def create(request: Any, options: object) -> "ProcessGroup | Backend":
    """`request` is a `_DistributedBackendOptions`."""
    if options is not None and not isinstance(options, c10d.Backend.Options):
        raise InvalidError("allrail takes no pg_options: its settings are ALLRAIL_* variables")
    if request.enable_reconfigure:
        raise InvalidError("allrail cannot reconfigure a process group")
    ranks = request.global_ranks_in_group
    timeout = request.timeout
    if ranks and (job := _job_of_default_group()):
        group = job.world.subgroup(ranks)
    else:
        rank = request.group_rank
        size = request.group_size
        job = TorchJob(request.store, rank, size, timeout.total_seconds(), is_default=not ranks)
        group = job.world
    backend = Backend(job, group, timeout)

    # If a group is returned, PyTorch drops the group that it began to build, and with it the
    # backends of other devices. So return only a backend if there may be others.
    begun = request.process_group
    if begun._device_types or begun.name() != "custom":
        return backend
    return ProcessGroup(backend, request)


def _job_of_default_group() -> TorchJob | None:
    world = dist.group.WORLD
    if world is None or _CPU not in world._device_types:
        return None
    backend = world._get_backend(_CPU)
    backend = getattr(backend, "wrapped_pg", backend)
    return backend.job if isinstance(backend, Backend) else None


def allocate(shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A tensor of zeros from which large calls can send without a copy.

    On shared memory, only tensors of over 32 MiB avoid the copy. The default group's backend for
    CPU tensors must be allrail. A forked child shares the tensor's memory with its parent.
    """
    if (job := _job_of_default_group()) is None:
        raise InvalidError('allocate needs init_process_group("allrail") first')
    size = torch.empty(shape, dtype=dtype, device="meta")
    memory = job.world.allocate(size.nbytes or dtype.itemsize, "uint8")
    return torch.frombuffer(memory, dtype=dtype)[: size.numel()].view(size.shape)


class ProcessGroup(ShortcutGroup):
    """A group that has allrail as its only backend."""

    def __init__(self, backend: Backend, request: Any) -> None:
        rank = backend.rank()
        size = backend.size()
        super().__init__(request.process_group.get_group_store(), rank, size)
        self._backend = backend
        self._checked = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        registered: c10d.Backend = backend
        if c10d.get_debug_level() == c10d.DebugLevel.DETAIL and dist.is_gloo_available():
            self._checked = True
            # PyTorch adds these checks only to groups that it builds itself.
            registered = _create_process_group_wrapper(
                backend, request.group_id, request.store, rank, size, request.timeout
            )
        self._register_backend(_CPU, self.BackendType.CUSTOM, registered)
        self._set_default_backend(self.BackendType.CUSTOM)

    def getBackendName(self) -> str:
        return "allrail"

    def register_pre_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        self._checked = True
        super().register_pre_hook(hook_id, hook)

    def register_post_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        self._checked = True
        super().register_post_hook(hook_id, hook)
