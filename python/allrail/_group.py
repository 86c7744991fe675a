"""Groups, whose calls block, and their queues, whose calls do not."""

import array
import math
import os
from collections.abc import Sequence
from typing import Any

from allrail import _native
from allrail._agreement import Agreement
from allrail._calls import Buffer, Calls, Op
from allrail._native import Array, Pending
from allrail._store import Store


class Queue(Calls[Pending, Pending, Pending]):
    """Makes a group's calls without waiting. Do not touch a call's buffers until it ends."""

    def __init__(self, group: _native.Group) -> None:
        self._group = group
        self._call = group.start

    def _finish(self, pending: Pending) -> Pending:
        return pending

    def _all_reduce_with_feedback(self, values: Buffer, op: Op, residual: Buffer) -> Pending:
        """`residual` carries what compression rounds away from one such call to the next."""
        return self._call("all-reduce", values, values, op, None, None, None, 0, residual)


class Group(Calls[None, int, Array]):
    """Ranks that make calls together. The `with_` methods give handles with other options."""

    queue: Queue
    """The queued forms of the calls."""

    def __init__(self, group: _native.Group) -> None:
        self._group = group
        self._call = group.call
        self.queue = Queue(group)

    def _finish(self, pending: Pending) -> Any:
        return pending.wait()

    @property
    def rank(self) -> int:
        """This rank's position in the group."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._group.size

    @property
    def world_ranks(self) -> list[int]:
        """Each rank's world rank, or its seat in an elastic job. Errors use these numbers."""
        return self._group.world_ranks

    @property
    def rails(self) -> list[str]:
        """The names of this rank's rails, such as `shm` and `tcp:eth0`."""
        return self._group.rails

    def subgroup(self, ranks: Sequence[int]) -> "Group":
        """The group of these ranks, in this order. Only they call this, and it does not block."""
        return Group(self._group.subgroup(ranks))

    def split(self, color: int | None, key: int = 0) -> "Group | None":
        """A collective that gives each rank the group of those with its colour, ordered by key."""
        own = array.array("q", [color is not None, color or 0, key])
        every = own * self.size
        self.with_algorithm("auto").all_gather(own, every)
        ranks = [rank for rank in range(self.size) if every[3 * rank : 3 * rank + 2] == own[:2]]
        ranks.sort(key=lambda rank: every[3 * rank + 2])
        return None if color is None else self.subgroup(ranks)

    def agree(self, name: str, timeout: float | None = None) -> Agreement:
        """The next agreement called `name`. It is not ordered with the group's other calls."""
        return Agreement(self._group.agree(name, timeout))

    def with_algorithm(self, algorithm: str, *, within: str | None = None) -> "Group":
        """Forces `algorithm`. If `within` is given for inside hosts, it runs only across hosts."""
        return Group(self._group.with_algorithm(algorithm, within))

    def with_compression(self, compression: str | None) -> "Group":
        """Sends float sums and means between hosts as "bf16" or "int8", or with None exactly.

        This applies to `all_reduce` and `reduce_scatter`. The other calls are unchanged.
        """
        return Group(self._group.with_compression(compression))

    def with_shape(self, shape: Sequence[int]) -> "Group":
        """Adds a shape to collectives without `counts`, so that ranks must agree on it too."""
        return Group(self._group.with_shape(shape))

    def with_timeout(self, seconds: float) -> "Group":
        """Gives calls this timeout instead of the communicator's."""
        return Group(self._group.with_timeout(seconds))

    def with_rail(self, name: str) -> "Group":
        """Pins sends and receives to one of `rails`. The peer must pin its end of that rail."""
        return Group(self._group.with_rail(name))

    def allocate(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """A NumPy array of zeros from which large calls can send without a copy.

        On shared memory, only arrays of over 32 MiB avoid the copy. A forked child shares the
        array's memory with its parent.
        """
        import numpy  # The package does not depend on NumPy.

        shape = numpy.broadcast_shapes(shape)
        dtype = numpy.dtype(dtype)
        memory = self._group.allocate(math.prod(shape) * dtype.itemsize)
        return numpy.frombuffer(memory, dtype).reshape(shape)

    def open_store(
        self,
        directory: str | os.PathLike[str],
        budget: int | str,
        *,
        model: str = "",
        format: str = "",
        decline: str | None = None,
    ) -> Store:
        """Opens the store that this group's ranks keep together, each in its own `directory`.

        If the ranks' offers do not match, or a rank declines, all get a RefusedError that names the
        rank and the reason.
        """
        return Store(self._group.open_store((directory, budget, model, format, decline), False))

    def open_local_store(
        self,
        directory: str | os.PathLike[str],
        budget: int | str,
        *,
        model: str = "",
        format: str = "",
    ) -> Store:
        """Opens a store for this rank alone. It may share its directory with a group's store."""
        return Store(self._group.open_store((directory, budget, model, format, None), True))

    def __repr__(self) -> str:
        return f"<allrail.{type(self).__name__}: rank {self.rank} of {self.size}>"
