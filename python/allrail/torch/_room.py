"""Waits for room when the job has as many unfinished calls as it can hold.

A collective ends at its timeout at the latest, so a call may wait behind one. Messages have no such
timeout. If only they fill the queue, they may all need a call that this rank has yet to make.

So may a collective, but that looks no different from a late peer. A long wait therefore only warns.
"""

import math
import time
import warnings
from collections.abc import Hashable
from typing import Any

from allrail import Group, LimitError, Pending, Queue

_RETRY_SECONDS = 0.001
_WARNING_SECONDS = 10.0


class Room:
    """One job's unfinished collectives."""

    def __init__(self) -> None:
        # A group's collectives end in order, so its latest stands for all of them.
        self.latest: dict[Hashable, Pending] = {}

    def unfinished_collective(self) -> Pending | None:
        return next((call for call in list(self.latest.values()) if not call.done()), None)


class WaitingQueue(Queue):
    """A group's queue whose calls wait for room. Its collectives are noted under `key`."""

    def __init__(self, group: Group, room: Room, key: Hashable | None) -> None:
        self._group = group._group
        self._room = room
        self._key = key

    def _call(self, *arguments: Any) -> Pending:
        may_have_room = True
        warn_at = time.monotonic() + _WARNING_SECONDS
        while True:
            try:
                call = self._group.start(*arguments)
                break
            except LimitError as error:
                if not may_have_room:
                    raise
                if time.monotonic() >= warn_at:
                    warn_at = math.inf
                    warnings.warn(
                        f"allrail has waited {_WARNING_SECONDS:g}s for room, and will go on until"
                        f" a collective ends or times out: {error}",
                        stacklevel=1,
                    )
            # The last collective may have ended just now, so one more attempt follows in any case.
            if collective := self._room.unfinished_collective():
                collective.wait_for(_RETRY_SECONDS)
            may_have_room = collective is not None
        if self._key is not None:
            self._room.latest[self._key] = call
        return call
