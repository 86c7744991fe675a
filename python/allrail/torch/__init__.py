"""The `allrail` backend of `torch.distributed`.

PyTorch finds it through an entry point, so `dist.init_process_group("allrail")` needs no import.
"""

import torch.distributed

import allrail_autoload

# First, since it refuses a PyTorch that lacks what the other modules import.
from allrail.torch import _versions  # noqa: F401

# isort: split
from allrail.torch import _ddp  # noqa: F401
from allrail.torch._compression import CompressionState, compression_hook
from allrail.torch._create import create
from allrail.torch._elastic import ElasticDataParallel, ElasticSampler
from allrail.torch._options import Options
from allrail.torch._process_group import allocate
from allrail.torch._shrink import lost_ranks

__all__ = [
    "CompressionState",
    "ElasticDataParallel",
    "ElasticSampler",
    "Options",
    "allocate",
    "compression_hook",
    "lost_ranks",
]


def _register() -> None:
    """Makes the name `allrail` known to `torch.distributed`. Importing this module does so too."""
    allrail_autoload.install()
    torch.distributed.Backend.register_backend("allrail", create, True, ["cpu"])


_register()
