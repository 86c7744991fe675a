"""Shows PyTorch's profiler how long each call really takes, as `allrail:all_reduce` and so on."""

from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor
from torch.futures import Future

from allrail.torch._watchers import Watchers
from allrail.torch._work import Work

is_profiling = torch._C._autograd._profiler_enabled


def record(
    name: str,
    inputs: Iterable[Tensor],
    call: Callable[[], Work],
    watchers: Watchers,
    watcher: Hashable | None,
) -> Work:
    """Makes `call`, under an event that lasts until it has ended."""
    event = torch._C._autograd._record_function_with_args_enter(name, *inputs)
    ended: Future[None] = Future()
    # This carries the profiler's state to the thread that completes the future.
    recorded = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
    try:
        work = call()
    except BaseException:
        ended.set_result(None)
        raise

    def end() -> None:
        work.await_calls()
        ended.set_result(None)

    # The profiler takes an event for asynchronous only if it ends on another thread. That is not
    # the group's usual watcher, which callbacks can hold up.
    watchers.add(watcher and (watcher, "profiler"), end)
    work.recorded = recorded
    if work.is_finished:
        recorded.wait()
    return work
