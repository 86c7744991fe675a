"""Joining a job, and leaving it."""

import atexit
import contextlib
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Self

from allrail import _native
from allrail._agreement import Agreement
from allrail._errors import Error
from allrail._group import Group

Setting = str | int | float | bool | timedelta | Path | None

_open: set[_native.Communicator] = set()


class Communicator(Group):
    """One rank's membership of a job, and the group of all ranks.

    It stays open until `close`, the end of a `with` block, or the end of the program.
    """

    def __init__(self, native: _native.Communicator) -> None:
        super().__init__(native.world())
        self._native = native
        _open.add(native)

    def health(self) -> None:
        """Raises the first cause of failure, if there has been one."""
        self._native.health()

    def set_timeout(self, seconds: float | None) -> None:
        """Sets how long a call may wait for live peers, for running calls too. None is no limit."""
        self._native.set_timeout(seconds)

    def rank_of(self, id: int) -> int:
        """The rank of the peer with this id, in a job joined by `connect_node`."""
        return self._native.rank_of(id)

    def register(self, values: object) -> _native.Registration:
        """Lets RDMA use a buffer without a copy, for as long as the result is kept.

        `values` must support the buffer protocol. For a tensor, pass its `.numpy()`.
        """
        return self._group.register(values)

    def abort(self, reason: str) -> None:
        """Ends the job. Every call on every rank, now or later, fails with `reason`."""
        self._native.abort(reason)

    def close(self) -> None:
        """Finishes the queued calls and leaves. Raises the job's failure, if it had one."""
        _open.discard(self._native)
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            _open.discard(self._native)
            _leave(self._native, error)


class Admitted:
    """A rank after all ranks have been admitted, and before it has opened its links."""

    def __init__(self, native: _native.Admitted) -> None:
        self._native = native
        self.rank = native.rank
        self.size = native.size

    def agree(self, name: str, timeout: float | None = None) -> Agreement:
        """`Group.agree` for the group of all ranks, which needs no links."""
        return Agreement(self._native.agree(name, timeout))

    def connect(self) -> Communicator:
        """Opens the links, and returns once every rank is ready."""
        return Communicator(self._native.connect())


def connect(**settings: Setting) -> Communicator:
    """Joins a job. Each setting is named like its `ALLRAIL_*` variable, which it overrides."""
    return admit(**settings).connect()


def admit(**settings: Setting) -> Admitted:
    """The first half of `connect`: returns once every rank has been admitted."""
    return Admitted(_native.admit(as_text(settings)))


def connect_node(nodes: int, ids: Sequence[int], **settings: Setting) -> list[Communicator]:
    """Joins a job of `nodes` processes with one rank for each of this process's peer `ids`."""
    return [Communicator(native) for native in _native.connect_node(as_text(settings), nodes, ids)]


def as_text(settings: dict[str, Setting]) -> dict[str, str]:
    """Converts keyword arguments to `ALLRAIL_*` variables.

    None means "never" for `timeout` and `stall_warning`. For any other setting, None leaves the
    environment's value in force.
    """
    return {
        f"ALLRAIL_{name.upper()}": str(
            value.total_seconds() if isinstance(value, timedelta) else value
        )
        for name, value in settings.items()
        if value is not None or name in ("timeout", "stall_warning")
    }


def _leave(native: _native.Communicator, error: BaseException | None) -> None:
    """Closes without raising. After an exception, queued calls are not waited for."""
    with contextlib.suppress(Error):
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            reason = f"{type(error).__name__}: {error}".removesuffix(": ")
            native.abort(reason[:1000].encode(errors="replace").decode())
        native.close()


def _uncaught() -> BaseException | None:
    """The exception that is ending the program. In an interactive session, none does."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


@atexit.register
def _leave_all() -> None:
    natives = list(_open)
    _open.clear()
    # Rank 0 waits for the others to leave, which may be ranks of this process.
    for native in sorted(natives, key=lambda native: native.rank, reverse=True):
        _leave(native, _uncaught())


def _leave_early() -> None:
    if _uncaught() is not None:
        _leave_all()


# Python joins its threads before it runs `atexit`, and a thread may be in a call that only the
# abort would end. This private hook is the only one that runs before the join.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_leave_early)  # type: ignore[attr-defined]
