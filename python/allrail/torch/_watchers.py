"""Background threads that wait for calls which the program may never wait for itself."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

_IDLE_SECONDS = 5.0
_CLOSE_SECONDS = 10.0


class Watchers:
    """Each watcher runs its tasks in order, on a thread that ends when it has been idle."""

    def __init__(self, abort: Callable[[str], None] = lambda reason: None) -> None:
        """With `abort`, a task can end the job."""
        self.abort = abort
        self._changed = threading.Condition()
        self._tasks: dict[Hashable, deque[Callable[[], None]]] = {}
        self._threads: set[threading.Thread] = set()
        self._closed = False

    def add(self, watcher: Hashable | None, task: Callable[[], None]) -> None:
        """Queues `task` for the watcher with this key. With None, it gets a thread of its own."""
        with self._changed:
            # A future's callback may wait for a call that it makes, as PowerSGD's hook does.
            if watcher is None or threading.current_thread() in self._threads:
                watcher = object()
                idle = 0.0
            else:
                idle = _IDLE_SECONDS
            if watcher not in self._tasks:
                thread = threading.Thread(None, self._run, "allrail", (watcher, idle), daemon=True)
                thread.start()
                self._threads.add(thread)
                self._tasks[watcher] = deque()
            self._tasks[watcher].append(task)
            self._changed.notify_all()

    def close(self) -> None:
        """Joins the threads. A thread that is inside PyTorch when Python exits would crash it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            threads = self._threads - {threading.current_thread()}
        # A callback that never returns must not keep the process alive.
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, watcher: Hashable, idle: float) -> None:
        while task := self._next(watcher, idle):
            task()
            del task  # It would keep its tensors alive while the watcher is idle.

    def _next(self, watcher: Hashable, idle: float) -> Callable[[], None] | None:
        with self._changed:
            tasks = self._tasks[watcher]
            self._changed.wait_for(lambda: tasks or self._closed, idle)
            if tasks:
                return tasks.popleft()
            del self._tasks[watcher]
            self._threads.remove(threading.current_thread())
            return None
