"""Lets PyTorch find allrail in a program that does not import it.

`import torch` calls `install` in every program, through an entry point. So this is a package of its
own, which loads allrail only for a group that asks for it.
"""

import functools
import os
from typing import Any


@functools.cache
def install() -> None:
    """Wraps the class with which PyTorch reads a backend's name, such as "cpu:gloo,cuda:nccl"."""
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    # Registering the backend here would change the default backend of some of Gloo's groups.
    dist.Backend.backend_list.append("allrail")
    dist.Backend.backend_capability["allrail"] = ["cpu"]
    dist.Backend.backend_type_map["allrail"] = dist.ProcessGroup.BackendType.CUSTOM
    config: Any = dist.distributed_c10d.BackendConfig
    parse = config.__init__

    def choose_backends(self: Any, name: str) -> None:
        parse(self, name)
        backends = self.device_backend_map
        if "allrail" in backends.values():
            from allrail.torch._versions import check_backends

            check_backends(backends)
            if name == "allrail" and (device := torch.accelerator.current_accelerator()):
                backends[device.type] = name
            elif backends.get("cpu", "allrail") != "allrail":
                # First, so that allrail finds the CPU's backend in the group, and keeps it.
                self.device_backend_map = {"cpu": backends["cpu"], **backends}
        elif backends.get("cpu") == "gloo" and os.environ.get("ALLRAIL_REPLACE_GLOO"):
            from allrail import _native

            if _native.replace_gloo():
                from allrail.torch._gloo import replace

                replace(self)

    config.__init__ = choose_backends
