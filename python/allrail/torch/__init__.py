"""The `allrail` backend of `torch.distributed`, for CPU tensors.

PyTorch finds it through an entry point, so `dist.init_process_group("allrail")` needs no import.
"""

import torch

__all__ = ["ElasticDataParallel", "allocate"]


def _register() -> None:
    """Makes the name `allrail` known to `torch.distributed`. Importing this module does so too."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14):
        raise ImportError(f"allrail needs PyTorch 2.14 or later, but this is {torch.__version__}")
    if not torch.distributed.is_available():
        raise ImportError("allrail needs torch.distributed, which this build of PyTorch lacks")

    # Imported after the checks, since older versions of PyTorch lack its base classes.
    from allrail.torch._process_group import create

    torch.distributed.Backend.register_backend("allrail", create, extended_api=True, devices="cpu")


_register()

from allrail.torch._elastic import ElasticDataParallel  # noqa: E402
from allrail.torch._process_group import allocate  # noqa: E402
