"""Runs a job's staged calls on threads of Python, and ends the job if one is left half done."""

import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import allrail
from allrail import Communicator, Pending
from allrail.torch._room import Room
from allrail.torch._staging.devices import EarlierWork
from allrail.torch._staging.pool import Pool
from allrail.torch._watchers import Watchers

_POLL_SECONDS = 0.001
# After one of these, no rank is left waiting: nothing was sent, or all ranks have the error.
SETTLED = (
    *(allrail.InvalidError, allrail.MismatchError, allrail.AbortedError, allrail.ClosedError),
    *(allrail.RankLostError, allrail.RankLeftError, allrail.RegroupedError),
)


class Staging:
    """What a job's groups share for staging. An elastic job has no `communicator`."""

    def __init__(self, communicator: Communicator | None) -> None:
        self._communicator = communicator
        self.room = Room()
        self.pool = Pool()
        self._threads = Watchers()
        self._tasks: set[Task] = set()
        self._working: set[object] = set()
        self._last_work = 0.0

    def check_job(self) -> None:
        if self._communicator is not None:
            self._communicator.health()

    def abort(self, reason: str) -> None:
        # A job that has failed already keeps its cause, and its survivors may be shrinking it.
        with contextlib.suppress(allrail.Error):
            self.check_job()
            if self._communicator is not None:
                self._communicator.abort(reason)

    @contextlib.contextmanager
    def ending_job_on_failure(self) -> Iterator[None]:
        """Other ranks would take this rank's next call for the rest of one that it has given up."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, SETTLED):
                self.abort(describe(error))
            raise

    def start(self, thread: Hashable | None, task: "Task") -> None:
        """Runs `task` after the others of its thread. With None, it gets a thread of its own."""
        # The context has the caller's OpenTelemetry span.
        context = contextvars.copy_context()

        def run() -> None:
            context.run(task.run)
            self._tasks.remove(task)

        self._tasks.add(task)
        self._threads.add(thread, run)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Marks a task's waits for its device, and for ranks that are known to have called."""
        self._working.add(token := object())
        try:
            yield
        finally:
            self._last_work = time.monotonic()
            self._working.remove(token)

    def await_device(self, earlier: EarlierWork) -> None:
        with self.working():
            earlier.wait(self.check_job)

    def finish(self, seconds: float) -> None:
        """Waits for the tasks, unless none has been working for this long."""
        start = time.monotonic()
        while any(task.is_due() for task in list(self._tasks)):
            if not self._working and time.monotonic() > max(start, self._last_work) + seconds:
                return
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._threads.close()
        self.pool.clear()


class Task:
    """Stands in for the native handle of a call that a thread of Python makes."""

    # For a message: the native call on which its timeout acts now.
    awaited: Pending | None = None
    # For a receive: the call that a send matches.
    match: Pending | None = None

    def __init__(self, staging: Staging, body: Callable[[], object]) -> None:
        self._staging = staging
        self._body: Callable[[], object] | None = body
        self._ended = threading.Event()
        self._result: object = None
        self._error: allrail.Error | None = None

    def run(self) -> None:
        assert self._body is not None
        try:
            self._result = self._body()
        except allrail.Error as error:
            self._error = error
        except BaseException as cause:
            self._error = allrail.AbortedError(describe(cause))
            self._error.__cause__ = cause
            if not isinstance(cause, Exception):
                raise
        finally:
            self._body = None
            self._ended.set()

    def done(self) -> bool:
        return self._ended.is_set()

    def wait_for(self, seconds: float) -> bool:
        try:
            return self._ended.wait(min(seconds, threading.TIMEOUT_MAX))
        except BaseException as error:
            # As in a native wait.
            self._staging.abort(describe(error))
            raise

    def wait(self) -> Any:
        self.wait_for(math.inf)
        if self._error is not None:
            raise self._error
        return self._result

    def _time_out(self, seconds: float) -> None:
        if self.awaited is not None:
            self.awaited._time_out(seconds)

    def is_due(self) -> bool:
        """Whether a rank that closes must wait for it. Closing cancels an unmatched receive."""
        return self.match is None or self.match.done()


def describe(error: BaseException) -> str:
    """The reason with which the job is aborted."""
    if not isinstance(error, Exception):
        return f"interrupted by {type(error).__name__}"
    return f"a staged call failed with {type(error).__name__}: {error}"[:1000]
