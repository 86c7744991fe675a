"""Threads that see calls to their end when nobody else may be waiting for them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

_IDLE_SECONDS = 5.0
_CLOSE_SECONDS = 10.0


class Lanes:
    """Runs the tasks of each lane in order, on a thread that lasts while the lane is in use."""

    def __init__(self, abort: Callable[[str], None]) -> None:
        self.abort = abort
        self._changed = threading.Condition()
        self._tasks: dict[Hashable, deque[Callable[[], None]]] = {}
        self._threads: set[threading.Thread] = set()
        self._closed = False

    def add(self, lane: Hashable | None, task: Callable[[], None]) -> None:
        """With no lane, the task has a thread to itself."""
        with self._changed:
            # A future's callback may wait for a call that it makes, as PowerSGD's hook does.
            if lane is None or threading.current_thread() in self._threads:
                lane = object()
                idle = 0.0
            else:
                idle = _IDLE_SECONDS
            if lane not in self._tasks:
                thread = threading.Thread(None, self._run, "allrail", (lane, idle), daemon=True)
                thread.start()
                self._threads.add(thread)
                self._tasks[lane] = deque()
            self._tasks[lane].append(task)
            self._changed.notify_all()

    def close(self) -> None:
        """Waits for the threads, since one that is in PyTorch when Python ends would crash it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            threads = self._threads - {threading.current_thread()}
        # A callback that never returns must not keep the process alive.
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, lane: Hashable, idle: float) -> None:
        while task := self._next(lane, idle):
            task()
            del task  # It would keep its tensors alive while the lane is idle.

    def _next(self, lane: Hashable, idle: float) -> Callable[[], None] | None:
        with self._changed:
            tasks = self._tasks[lane]
            self._changed.wait_for(lambda: tasks or self._closed, idle)
            if tasks:
                return tasks.popleft()
            del self._tasks[lane]
            self._threads.remove(threading.current_thread())
            return None
