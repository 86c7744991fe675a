"""A process group whose ranks can be replaced, for `enable_reconfigure` and for torchft."""

import secrets
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from allrail import Group, InvalidError
from allrail._communicator import Setting
from allrail.torch import _rendezvous
from allrail.torch._backend import Backend
from allrail.torch._job import TorchJob
from allrail.torch._process_group import ProcessGroup
from allrail.torch._work import Work


class ReconfigurableBackend(Backend):
    supports_reconfigure = True
    _why_closed = "the process group has been destroyed, or has yet to be reconfigured"
    # This rank and the number of ranks, which PyTorch's own class cannot change.
    place: tuple[int, int]

    def attach(self, job: TorchJob, group: Group, timeout: timedelta) -> None:
        self.place = group.rank, group.size
        super().attach(job, group, timeout)

    def rank(self) -> int:
        return self.place[0]

    def size(self) -> int:
        return self.place[1]


class ReconfigurableGroup(ProcessGroup):
    """Makes no call until its ranks have first been set."""

    supports_reconfigure = True
    _backend: ReconfigurableBackend

    def __init__(
        self,
        store: c10d.Store,
        name: str,
        place: tuple[int, int],
        timeout: timedelta,
        settings: dict[str, Setting],
        replaces_gloo: bool = False,
    ) -> None:
        # A backend always has a job, so it begins with one of this rank alone.
        job = TorchJob(c10d.HashStore(), 0, 1, max(timeout, timedelta(minutes=1)), settings, False)
        backend = ReconfigurableBackend(job, job.world, timeout, replaces_gloo)
        super().__init__(backend, store, name)
        backend.shutdown()
        backend.place = place
        self._settings = settings
        self._handle = secrets.token_hex(16)
        self._used_uuids: set[int] = set()

    def rank(self) -> int:
        return self._backend.rank()

    def size(self) -> int:
        return self._backend.size()

    getRank = rank
    getSize = size

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Work:
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        if self._handle not in handles or len(set(handles)) < len(handles):
            raise InvalidError("the handles must include this rank's own, and none twice")
        if opts.uuid in self._used_uuids:
            raise InvalidError(f"each reconfiguration needs a new uuid, but {opts.uuid} is used")
        self._used_uuids.add(opts.uuid)
        store = c10d.PrefixStore(f"reconfigure/{opts.uuid}", self._store)
        timeout = opts.timeout or self._backend.timeout
        self.set_ranks(store, handles.index(self._handle), len(handles), timeout)
        return self._backend._done

    def set_ranks(self, store: c10d.Store, rank: int, size: int, timeout: timedelta) -> None:
        """Forms a group with the others that use `store`, whose prefix must be new.

        If all of them were in one group before, they keep their links.
        """
        backend = self._backend
        job = backend.job
        own = [job.lineage if backend.owns_job else None, job.communicator.rank]
        ranks = _rendezvous.exchange(store, rank, size, own, timeout.total_seconds())
        if backend.owns_job and all(lineage == job.lineage for lineage, _ in ranks):
            job.shrink([member for _, member in ranks], timeout.total_seconds())
        else:
            backend.shutdown()
            job = TorchJob(store, rank, size, timeout, self._settings, is_default=False)
        backend.attach(job, job.world, backend.timeout)
