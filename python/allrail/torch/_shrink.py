"""What `shrink_group` needs beyond the backend's own `shrink`."""

from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d

import allrail
from allrail.torch._backend import Backend, backend_of
from allrail.torch._process_group import ProcessGroup


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """The ranks of `group` that are at fault for its job's failure, to pass to `shrink_group`.

    The list is empty if the job has not failed. `group` is the default group if omitted.
    """
    if (backend := backend_of(group or distributed_c10d._get_default_group())) is None:
        raise allrail.InvalidError("lost_ranks needs a group whose backend is allrail")
    culprits = backend.job.culprits()
    return [rank for rank, member in enumerate(backend.members) if member in culprits]


def _create_shrunk_group(backend: Any, ranks: list[int], facts: Any, is_default: bool) -> Any:
    """PyTorch's own group would pass for Gloo's, and needs a store that rank 0 may have served."""
    if not isinstance(backend, Backend):
        return _create_for_other_backends(backend, ranks, facts, is_default)
    if is_default or not backend.owns_job:
        # PyTorch would record the ranks from before the shrink, which no longer name anyone.
        world = backend.job.world.world_ranks
        ranks[:] = [world.index(member) for member in backend.members]
    name = facts["new_group_name"]
    group = ProcessGroup(backend, PrefixStore(f"{name}/", facts["store"]), name)
    group._set_group_desc(f"{facts['original_group_name']}:shrunk")
    return group


_create_for_other_backends: Any = getattr(distributed_c10d, "_create_shrunk_process_group", None)
if _create_for_other_backends is not None:
    distributed_c10d._create_shrunk_process_group = _create_shrunk_group  # type: ignore[assignment]
