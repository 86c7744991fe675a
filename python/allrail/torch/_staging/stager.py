"""Runs a group's staged calls in order, on a thread of the group's own."""

import math
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

import allrail
from allrail.torch._staging.devices import EarlierWork
from allrail.torch._staging.pipeline import Pipeline
from allrail.torch._staging.tasks import SETTLED, Staging, Task, describe

_MAX_TASKS = 8192


class Stager:
    """One group's tasks. While it has any, the group's calls on CPU tensors must join them."""

    def __init__(self, staging: Staging) -> None:
        self.staging = staging
        self.pipeline = Pipeline(staging.pool)
        # The key of the group's thread, and of its latest collective in the room.
        self.key = object()
        self._tasks: deque[Task] = deque()
        self._changing = threading.Lock()
        self._running = threading.Lock()
        self._failure: str | None = None

    def is_idle(self) -> bool:
        return not self._tasks and self._failure is None

    def submit(self, body: Callable[[], object], earlier: EarlierWork, is_queued: bool) -> Task:
        """A blocking call runs on the caller's thread, if it is next."""
        task = Task(self.staging, partial(self._run, body, earlier))
        while True:
            with self._changing:
                if len(self._tasks) < _MAX_TASKS:
                    runs_here = not is_queued and not self._tasks
                    self._tasks.append(task)
                    if not runs_here:
                        self.staging.start(self.key, task)
                    break
                oldest = self._tasks[0]
            oldest.wait_for(math.inf)
        if runs_here:
            task.run()
        return task

    def finish(self) -> None:
        """Waits for the tasks, whose own waits all have limits."""
        for task in list(self._tasks):
            task.wait_for(math.inf)

    def _run(self, body: Callable[[], object], earlier: EarlierWork) -> object:
        try:
            with self._running, self.staging.ending_job_on_failure():
                if self._failure is not None:
                    self.staging.check_job()
                    raise allrail.AbortedError(self._failure)
                # An earlier call may still write to a CPU tensor that this one copies.
                if (latest := self.staging.room.latest.get(self.key)) is not None:
                    while not latest.wait_for(1):
                        pass
                self.staging.await_device(earlier)
                return body()
        except BaseException as error:
            if not isinstance(error, SETTLED):
                # An elastic job is not aborted, so its member must make no further call.
                self._failure = describe(error)
            raise
        finally:
            with self._changing:
                self._tasks.popleft()
