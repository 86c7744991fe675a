"""How the supported versions of PyTorch differ. No other module looks at the version."""

from typing import Any

import torch
import torch.distributed as dist

from allrail import InvalidError


def check_supported(version: str) -> tuple[int, ...]:
    """Returns the major and the minor number, unless that PyTorch is too old."""
    numbers = tuple(map(int, version.split(".")[:2]))
    if numbers < (2, 7):
        raise ImportError(f"allrail supports PyTorch 2.7 to 2.16, but this is {version}")
    if not dist.is_available():
        raise ImportError("allrail needs torch.distributed, which this build of PyTorch lacks")
    return numbers


_VERSION = check_supported(torch.__version__)

CAN_LIST_KEYS = _VERSION >= (2, 10)
"""Whether a store can list its keys."""
HAS_PYTHON_BACKENDS = _VERSION >= (2, 14)
"""Whether the dispatcher can call a backend in Python. Before, only a whole group can be Python."""
HIDES_CALLS = _VERSION < (2, 16)
"""Whether such a backend misses `gather_single`, and its handles `is_completed` and the source."""
ATTACHES_FLIGHT_RECORDER = _VERSION >= (2, 15)
"""Whether PyTorch attaches its flight recorder to every group."""

# For each method that PyTorch 2.13 renamed, its old name.
_OLD_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def method_name(name: str) -> str:
    """What this PyTorch calls a method of the process group."""
    return name if _VERSION >= (2, 13) else _OLD_NAMES.get(name, name)


def add_old_names(group: type) -> None:
    """Gives a process group's methods their old names too, unless PyTorch passes those on."""
    for name, old in _OLD_NAMES.items():
        if not HAS_PYTHON_BACKENDS or old.startswith("_"):
            setattr(group, old, getattr(group, name))


def check_backends(backends: dict[str, str]) -> None:
    """Refuses a group in which allrail would silently displace another device's backend."""
    if len(set(backends.values())) > 1 and not HAS_PYTHON_BACKENDS:
        raise InvalidError(
            f"allrail shares a group with another backend from PyTorch 2.14, but this is"
            f' {torch.__version__}: give it a group of its own, with new_group(backend="allrail")'
        )


def is_queued(opts: Any) -> bool:
    """Whether a call may return before it has ended. In PyTorch 2.7, most options do not say."""
    return getattr(opts, "asyncOp", True)


def factor_of(reduction: Any) -> Any:
    """The factor of a `PREMUL_SUM`, as a number or a tensor."""
    return reduction.factor if _VERSION >= (2, 13) else reduction.__getstate__()[1]


class _PlainBackend:
    """Stands in for the base class of backends, where Python cannot derive from that."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "allrail"


TorchBackend: Any = torch._C._distributed_c10d.Backend if HAS_PYTHON_BACKENDS else _PlainBackend
