"""Builds what `init_process_group` and `new_group` ask for."""

from typing import Any

from allrail import InvalidError
from allrail.torch import _mixed, _versions
from allrail.torch._backend import Backend
from allrail.torch._job import TorchJob
from allrail.torch._options import settings_of
from allrail.torch._process_group import ProcessGroup, default_backend
from allrail.torch._reconfigure import ReconfigurableGroup


def create(request: Any, options: object, replaces_gloo: bool = False) -> ProcessGroup | Backend:
    """`request` is a `_DistributedBackendOptions`."""
    settings = settings_of(options)
    ranks = request.global_ranks_in_group
    timeout = request.timeout
    place = request.group_rank, request.group_size
    store = request.store
    is_alone = True
    if _versions.HAS_PYTHON_BACKENDS:
        # If a group is returned, PyTorch drops the group that it began to build, and with it the
        # backends of other devices. So return only a backend if there may be others.
        begun = request.process_group
        is_alone = not begun._device_types and (replaces_gloo or begun.name() == "custom")
        store = begun.get_group_store()
    if getattr(request, "enable_reconfigure", False):
        if not is_alone:
            raise InvalidError("allrail cannot reconfigure a group that has another backend too")
        return ReconfigurableGroup(store, request.group_id, place, timeout, settings, replaces_gloo)

    default = default_backend() if ranks and not settings else None
    if default and not default.supports_reconfigure:
        job = default.job
        group = job.world.subgroup(ranks)
    else:
        job = TorchJob(request.store, *place, timeout, settings, is_default=not ranks)
        group = job.world
    backend = Backend(job, group, timeout, replaces_gloo)
    if is_alone:
        return ProcessGroup(backend, store, request.group_id)
    if _versions.HIDES_CALLS:
        _mixed.restore_hidden_calls()
    return backend
