"""Builds what `init_process_group` and `new_group` ask for."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _create_process_group_wrapper

from allrail import InvalidError
from allrail.torch._backend import Backend
from allrail.torch._buffers import refuse_device
from allrail.torch._job import Job
from allrail.torch._work import Work

_CPU = torch.device("cpu")
_is_profiling = torch._C._autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
# For these the dispatcher would pass on a resolved copy, and an output would never get its result.
_LAZY_VIEWS = torch.DispatchKeySet(torch.DispatchKey.Negative).add(torch.DispatchKey.Conjugate)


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
        job = Job(request.store, rank, size, timeout.total_seconds(), is_default=not ranks)
        group = job.world
    backend = Backend(job, group, timeout)

    # Returning a group makes PyTorch drop the one it began, with the other devices' backends.
    begun = request.process_group
    if begun._device_types or begun.name() != "custom":
        return backend
    return ProcessGroup(backend, request)


def _job_of_default_group() -> Job | None:
    world = dist.group.WORLD
    if world is None or _CPU not in world._device_types:
        return None
    backend = world._get_backend(_CPU)
    backend = getattr(backend, "wrapped_pg", backend)
    return backend.job if isinstance(backend, Backend) else None


def allocate(shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A tensor of zeros from which large calls can send without a copy.

    On shared memory it needs over 32 MiB for that. The default group's backend for CPU tensors must
    be allrail. A forked child shares it too.
    """
    if (job := _job_of_default_group()) is None:
        raise InvalidError('allocate needs init_process_group("allrail") first')
    size = torch.empty(shape, dtype=dtype, device="meta")
    memory = job.world.allocate(size.nbytes or dtype.itemsize, "uint8")
    return torch.frombuffer(memory, dtype=dtype)[: size.numel()].view(size.shape)


def _revealing(name: str) -> Callable[..., Any]:
    """PyTorch's method, but returning allrail's own handle."""
    inherited = getattr(dist.ProcessGroup, name)

    def method(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        latest = self._backend.latest
        latest.work = None
        try:
            with torch._C._ExcludeDispatchKeyGuard(_LAZY_VIEWS):
                wrapper = inherited(self, *arguments, **named)
        except RuntimeError:
            _check_devices([*arguments, *named.values()])
            raise
        # There is none if PyTorch only traced the call.
        return wrapper if latest.work is None else latest.work()

    # C++ calls the override again, unless the frame that called it has the override's name.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def _check_devices(argument: object) -> None:
    """PyTorch itself only says that the device has no backend."""
    if isinstance(argument, Tensor) and not argument.is_cpu:
        raise refuse_device(argument) from None
    if isinstance(argument, list | tuple):
        for item in argument:
            _check_devices(item)


class ProcessGroup(dist.ProcessGroup):
    """A group that has allrail as its only backend.

    PyTorch wraps a Python backend's handles in one that forwards only `wait` and `get_future`,
    which breaks `is_completed` and receiving from any rank. This class undoes that. Calls still
    pass the dispatcher, for the sake of the profiler, hooks and tensor subclasses.
    """

    def __init__(self, backend: Backend, request: Any) -> None:
        rank = backend.rank()
        size = backend.size()
        super().__init__(request.process_group.get_group_store(), rank, size)
        self._backend = backend
        self._done = Work((), [], (), backend.job.lanes, None)
        # Whether hooks or checks must see every call.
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

    def allreduce(self, *arguments: Any, **named: Any) -> Any:
        # The dispatcher and a handle cost several times what a small call does, so a blocking one
        # that nothing observes does without both, and shares one handle that has no result.
        if (
            len(arguments) == 2
            and type(opts := arguments[1]) is c10d.AllreduceOptions
            and not opts.asyncOp
            and len(tensors := arguments[0]) == 1
            and type(tensor := tensors[0]) is Tensor
            and not (self._checked or _is_profiling() or _dispatch_modes() or _is_transforming())
            and self._backend.try_blocking_allreduce(tensor, opts)
        ):
            return self._done
        return self._allreduce(*arguments, **named)

    _allreduce = _revealing("allreduce")

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        # PyTorch does not pass this one on to a Python backend.
        return self._backend.gather_single(output, input, opts or c10d.GatherOptions())

    gather_into_tensor = gather_single

    all_gather_single = _allgather_base = _revealing("all_gather_single")
    all_gather_single_coalesced = _revealing("all_gather_single_coalesced")
    all_to_all_single = _revealing("all_to_all_single")
    allgather = _revealing("allgather")
    allgather_coalesced = _revealing("allgather_coalesced")
    allreduce_coalesced = _revealing("allreduce_coalesced")
    alltoall = _revealing("alltoall")
    barrier = _revealing("barrier")
    broadcast = _revealing("broadcast")
    gather = _revealing("gather")
    recv = _revealing("recv")
    recv_anysource = _revealing("recv_anysource")
    reduce = _revealing("reduce")
    reduce_scatter = _revealing("reduce_scatter")
    reduce_scatter_single = _reduce_scatter_base = _revealing("reduce_scatter_single")
    reduce_scatter_single_coalesced = _revealing("reduce_scatter_single_coalesced")
    scatter = _revealing("scatter")
    send = _revealing("send")
