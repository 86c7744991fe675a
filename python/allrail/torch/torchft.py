"""allrail as a process group for torchft, which must be installed."""

from datetime import timedelta

from torch._C._distributed_c10d import Store
from torchft.process_group import ProcessGroupWrapper

from allrail._communicator import Setting
from allrail.torch._options import Options
from allrail.torch._reconfigure import ReconfigurableGroup

__all__ = ["ProcessGroupAllrail"]


class ProcessGroupAllrail(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of torchft's `ProcessGroupGloo`.

    When a quorum only loses replicas, the others keep their links. Each of the `settings` is named
    as for `allrail.connect`.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60), **settings: Setting) -> None:
        super().__init__(timeout)
        self._settings = Options(**settings).settings
        self._group: ReconfigurableGroup | None = None

    def getBackendName(self) -> str:
        return "torchft-allrail"

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ReconfigurableGroup:
        if self._group is None:
            place = rank, world_size
            self._group = ReconfigurableGroup(store, "", place, self._timeout, self._settings)
        self._group.set_ranks(store, rank, world_size, self._timeout)
        return self._group

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._group is not None:
            self._group._backend.set_timeout(timeout)

    def abort(self, errored: bool = True) -> None:
        if not errored:
            # torchft is about to configure the group again, which can keep its links.
            self._pg = None
        super().abort(errored)

    def shutdown(self) -> None:
        if self._group is not None:
            self._group.shutdown()
        self._group = None
        super().shutdown()
