"""Makes the parts of DDP that are written in C++ work with handles that are made in Python."""

import functools
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import BuiltinCommHookType, Reducer, _create_work_from_future
from torch.nn.parallel import DistributedDataParallel

from allrail.torch._backend import backend_of
from allrail.torch._mixed import future_behind
from allrail.torch._work import Work

_model_class: Any = DistributedDataParallel
_register = _model_class._register_builtin_comm_hook
_reducer_class: Any = Reducer
_set_handle = _reducer_class._set_forward_pass_work_handle


@functools.wraps(_register)
def _register_for_any_backend(model: Any, comm_hook_type: BuiltinCommHookType) -> None:
    """The built-in FP16 hook cannot read a future's value from Python, so use its Python twin."""
    group = model.process_group
    is_on_allrail = backend_of(group, model.device_type)
    if comm_hook_type == BuiltinCommHookType.FP16_COMPRESS and is_on_allrail:
        # This takes long to import.
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(group, fp16_compress_hook)
    else:
        _register(model, comm_hook_type)


def _set_lasting_handle(reducer: Reducer, work: dist.Work, uses_initial_size: bool) -> None:
    """Under `join`, the reducer keeps only a handle's C++ half, whose `wait` would never return."""
    if not uses_initial_size:
        future = work.get_future() if isinstance(work, Work) else future_behind(work)
        work = work if future is None else _create_work_from_future(future)
    _set_handle(reducer, work, uses_initial_size)


_model_class._register_builtin_comm_hook = _register_for_any_backend
_reducer_class._set_forward_pass_work_handle = _set_lasting_handle
