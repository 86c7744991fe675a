"""Keeps a group's queued collectives in order when a tensor goes through a copy.

allrail runs the collectives in order. But an input is copied when its call is made, and an output
is copied back some time after its call has ended. So a call may have to wait for an earlier one.
This concerns only CPU tensors: those on a device are copied in their call's turn.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from allrail import Pending
from allrail.torch._buffers import is_plain, tensors_in
from allrail.torch._layout import address_range
from allrail.torch._work import Work


class _Write(NamedTuple):
    """A queued collective, and the addresses of its outputs."""

    ranges: list[range]
    calls: Sequence[Pending]
    # The handle, if it has outputs to copy back. Its watcher keeps it alive until that is done.
    copying: weakref.ref[Work] | None

    def work(self) -> Work | None:
        work = None if self.copying is None else self.copying()
        return None if work is None or work.is_finished else work

    def has_ended(self) -> bool:
        return self.work() is None and all(call.done() for call in self.calls)


class CopyOrder:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._writes: deque[_Write] = deque()
        # The writes that copy back. A call on plain tensors can conflict only with these.
        self._copies: deque[_Write] = deque()

    def add(self, outputs: list[Tensor], calls: Sequence[Pending], copying: Work | None) -> None:
        ranges = [address_range(tensor) for tensor in outputs if tensor.is_cpu]
        write = _Write(ranges, calls, None if copying is None else weakref.ref(copying))
        with self._lock:
            self._writes.append(write)
            if copying is not None:
                self._copies.append(write)

    def may_conflict(self, *, copies: bool) -> bool:
        """Whether a call on plain tensors, which it `copies` or not, may have to wait."""
        return bool(self._writes and self._unfinished(self._writes if copies else self._copies))

    def copying(self) -> list[Work]:
        """The handles whose outputs may not be in place yet."""
        return [work for write in self._unfinished(self._copies) if (work := write.work())]

    def await_conflicts(self, arguments: Iterable[object], *, copies: bool) -> None:
        """Waits for the calls that write to these tensors, if either side goes through a copy."""
        if not self._writes:
            return
        tensors = [tensor for tensor in tensors_in(arguments) if tensor.is_cpu]
        is_direct = not copies and all(map(is_plain, tensors))
        writes = self._unfinished(self._copies if is_direct else self._writes)
        ranges = [address_range(tensor) for tensor in tensors] if writes else []
        for write in writes:
            if not any(_overlap(one, other) for one in write.ranges for other in ranges):
                continue
            if work := write.work():
                work.finish()
            for call in write.calls:
                while not call.wait_for(1):
                    pass

    def _unfinished(self, wanted: deque[_Write]) -> list[_Write]:
        if not self._writes:
            return []
        with self._lock:
            for writes in self._writes, self._copies:
                while writes and writes[0].has_ended():
                    writes.popleft()
            return list(wanted)


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)
