"""The handle of a collective that is held back behind callbacks."""

import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial
from typing import NoReturn

import allrail
from allrail.torch._watchers import Watchers
from allrail.torch._work import Work


def abort_held_call(watchers: Watchers, seconds: float) -> NoReturn:
    """Ends the job, since the other ranks wait for a call that this one cannot make."""
    message = (
        f"a collective waited {seconds:g}s for a future's callback that was attached before it: "
        "a callback must not wait for a later collective of its group"
    )
    watchers.abort(message)
    raise allrail.TimeoutError(message)


class HeldWork(Work):
    def __init__(self, watchers: Watchers, watcher: Hashable, seconds: float) -> None:
        super().__init__([], [], [], watchers, watcher)
        self._seconds = seconds
        self._making = threading.Lock()
        self._is_made = threading.Event()

    def make(self, call: Callable[[], Work]) -> None:
        """Makes the call, once. This handle then reports the outcome of the call's own handle."""
        with self._making:
            if self._is_made.is_set():
                return
            try:
                work = call()
                self._calls = work._calls
                self._outputs = work._outputs
                self._fixups = [work.check]
            except Exception as cause:
                self._fixups = [partial(_raise, cause)]
            self._is_made.set()

    def _wait_until_made(self) -> None:
        if not self._is_made.wait(self._seconds):
            self.make(partial(abort_held_call, self._watchers, self._seconds))

    def watch(self) -> None:
        if self._is_made.is_set():
            super().watch()
        else:
            # On the group's watcher, this wait would block the callbacks that it waits for.
            self._watchers.add((self._watcher, "held"), self._watch_once_made)

    def _watch_once_made(self) -> None:
        self._wait_until_made()
        self.watch()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        if seconds > 0 and not self._is_made.wait(seconds):
            raise allrail.TimeoutError(f"the wait timed out after {seconds:g}s")
        self._wait_until_made()
        return super().wait(timeout)

    def is_completed(self) -> bool:
        return self._is_made.is_set() and super().is_completed()


def _raise(error: Exception) -> None:
    raise error
