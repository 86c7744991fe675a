"""The handle of a collective that is held back behind callbacks."""

import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial
from typing import NoReturn

import allrail
from allrail.torch._lanes import Lanes
from allrail.torch._work import Work


def give_up(lanes: Lanes, seconds: float) -> NoReturn:
    """Ends the job, since the other ranks wait for a call that this one cannot make."""
    message = (
        f"a collective waited {seconds:g}s for a future's callback that was attached before it: "
        "a callback must not wait for a later collective of its group"
    )
    lanes.abort(message)
    raise allrail.TimeoutError(message)


class HeldWork(Work):
    def __init__(self, lanes: Lanes, lane: Hashable, seconds: float) -> None:
        super().__init__([], [], [], lanes, lane)
        self._seconds = seconds
        self._making = threading.Lock()
        self._is_made = threading.Event()

    def make(self, call: Callable[[], Work]) -> None:
        """Makes the call, once. Its own handle takes the steps, and this one follows it."""
        with self._making:
            if self._is_made.is_set():
                return
            try:
                work = call()
                self._calls = work._calls
                self._outputs = work._outputs
                self._steps = [work.check]
            except Exception as cause:
                self._steps = [partial(_raise, cause)]
            self._is_made.set()

    def _wait_until_made(self) -> None:
        if not self._is_made.wait(self._seconds):
            self.make(partial(give_up, self._lanes, self._seconds))

    def watch(self) -> None:
        if self._is_made.is_set():
            super().watch()
        else:
            # In its own lane it would block the callbacks that it waits for.
            self._lanes.add((self._lane, "held"), self._watch_once_made)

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
