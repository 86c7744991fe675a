"""Puts allrail in Gloo's place, for `ALLRAIL_REPLACE_GLOO`.

The program still sees the name that it asked for, since libraries choose their ways by that name.
"""

import functools
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist

from allrail.torch._create import create
from allrail.torch._process_group import default_backend
from allrail.torch._versions import HAS_PYTHON_BACKENDS

_BACKEND = "allrail_as_gloo"


def replace(config: Any) -> None:
    """Gives allrail the CPU tensors of a `BackendConfig` that has given them to Gloo."""
    backends = config.device_backend_map
    others = {device: name for device, name in backends.items() if device != "cpu"}
    if set(backends.values()) == {"gloo"}:
        # The group adds Gloo again if a rank has a GPU.
        others = {}
    elif not HAS_PYTHON_BACKENDS:
        warnings.warn(
            f"allrail leaves Gloo in the group {config}: it shares a group with another backend"
            f" from PyTorch 2.14, but this is {torch.__version__}",
            stacklevel=1,
        )
        return
    # Last, so that allrail finds the other backends in the group.
    config.get_device_backend_map = lambda: {**others, "cpu": _BACKEND}


def _create(request: Any, options: object) -> Any:
    if request.group_rank == 0 and default_backend() is None:
        _announce()
    return create(request, options, replaces_gloo=True)


@functools.cache
def _announce() -> None:
    print("allrail: replacing Gloo for CPU tensors (ALLRAIL_REPLACE_GLOO)", file=sys.stderr)


dist.Backend.register_backend(_BACKEND, _create, True, ["cpu"])
