"""Shows PyTorch's profiler how long each call really takes, as `allrail:all_reduce` and so on."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from allrail.torch._watchers import Watchers
from allrail.torch._work import Work

is_profiling = torch._C._autograd._profiler_enabled

# For each event that has not ended, the future that ends it.
_open: set[Future[None]] = set()
_lock = threading.Lock()


def _end(event: Future[None]) -> None:
    with _lock:
        if event in _open:
            _open.remove(event)
            event.set_result(None)


@functools.cache
def _end_events_when_the_profiler_stops() -> None:
    """An event that ended later would write to memory that the profiler has freed."""
    profiler: Any = torch.autograd.profiler
    disable = profiler._disable_profiler

    def end_events_and_disable() -> Any:
        for event in list(_open):
            _end(event)
        # Another thread may be in the midst of ending one.
        with _lock:
            return disable()

    profiler._disable_profiler = end_events_and_disable


def record(
    name: str,
    inputs: Iterable[Tensor],
    call: Callable[[], Work],
    watchers: Watchers,
    watcher: Hashable | None,
) -> Work:
    """Makes `call`, under an event that lasts until it has ended."""
    _end_events_when_the_profiler_stops()
    started = torch._C._autograd._record_function_with_args_enter(name, *inputs)
    event: Future[None] = Future()
    # This carries the profiler's state to the thread that completes the future.
    recorded = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(started, event)
    _open.add(event)
    try:
        work = call()
    except BaseException:
        _end(event)
        raise

    def end_with_the_call() -> None:
        work.await_calls()
        _end(event)

    # The profiler takes an event for asynchronous only if it ends on another thread. That is not
    # the group's usual watcher, which callbacks can hold up.
    watchers.add(watcher and (watcher, "profiler"), end_with_the_call)
    work.recorded = recorded
    if work.is_finished:
        recorded.wait()
    return work
