"""Makes DDP's built-in FP16 hook work on allrail's groups.

That hook is C++ code, which cannot read the value of a future that was completed in Python.
PyTorch has the same hook in Python, so DDP gets that one.
"""

import functools
from typing import Any

from torch._C._distributed_c10d import BuiltinCommHookType
from torch.nn.parallel import DistributedDataParallel

from allrail.torch._backend import backend_of

_model_class: Any = DistributedDataParallel
_register = _model_class._register_builtin_comm_hook


@functools.wraps(_register)
def _register_for_any_backend(model: Any, comm_hook_type: BuiltinCommHookType) -> None:
    group = model.process_group
    is_on_allrail = model.device_type == "cpu" and backend_of(group)
    if comm_hook_type == BuiltinCommHookType.FP16_COMPRESS and is_on_allrail:
        # This takes long to import.
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(group, fp16_compress_hook)
    else:
        _register(model, comm_hook_type)


_model_class._register_builtin_comm_hook = _register_for_any_backend
