"""PyTorch's handle for a call that may still be running."""

import signal
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import allrail
from allrail import Pending, _native
from allrail.torch._callbacks import CallbackOrder
from allrail.torch._staging.devices import adopt, off_the_programs_streams
from allrail.torch._watchers import Watchers

Fixup = Callable[[], None]
"""Runs after a call has ended, for example to copy its result into a strided tensor."""
_SLICE_SECONDS = 0.25


class Received(list[Tensor]):
    """The value of a receive's future."""

    sender: int


class Work(dist.Work):
    """Queued calls, and the fixups that put their results where the caller wants them.

    The first thread to see the calls end runs the fixups and completes the future.
    """

    # Class attributes as defaults keep `__init__` cheap for small calls.
    _finished = False
    _watched = False
    _error: Exception | None = None
    _sender: int | None = None
    # As in Gloo, a message's timeout runs only while somebody waits for it, or has its future.
    message_timeout: float | None = None
    # For a collective: orders the calls that its future's callbacks make.
    callbacks: CallbackOrder | None = None
    # While the profiler runs: completes when that has recorded the end of the calls.
    recorded: Future[None] | None = None
    # The call's accelerators. A future that knows them orders the work of its callbacks there.
    devices: Sequence[torch.device] = ()
    _promise: Future[object] | None = None
    _future: Future[list[Tensor]] | None = None

    def __init__(
        self,
        calls: Sequence[Pending],
        outputs: list[Tensor],
        fixups: Sequence[Fixup],
        watchers: Watchers,
        watcher: Hashable | None,
    ) -> None:
        super().__init__()
        self._calls = calls
        self._outputs = outputs
        self._fixups = fixups
        self._watchers = watchers
        self._watcher = watcher
        self._lock = threading.Lock()

    @property
    def is_finished(self) -> bool:
        return self._finished

    def watch(self) -> None:
        """Has a background thread finish this work, even if nobody waits for it."""
        if not self._watched:
            self._watched = True
            self._watchers.add(self._watcher, partial(self._wait_in_background, _interrupts()))

    def _wait_in_background(self, interrupts: int) -> None:
        # A thread that waits for a future, as DDP's backward pass does, cannot see Ctrl-C itself.
        since = time.monotonic()
        while not all(call.wait_for(_SLICE_SECONDS) for call in self._calls):
            if self._future is None:
                since = time.monotonic()
            elif _interrupts() > interrupts >= 0:
                self._watchers.abort("interrupted by KeyboardInterrupt")
                break
            elif (
                self.message_timeout is not None
                and time.monotonic() - since >= self.message_timeout
            ):
                for call in self._calls:
                    call._time_out(self.message_timeout)
        adopt(self.devices)
        self.finish()

    def await_calls(self) -> None:
        """Waits for the calls alone. It runs no fixup and no callback."""
        for call in self._calls:
            while not call.wait_for(_SLICE_SECONDS):
                pass

    def finish(self) -> None:
        """Waits for the calls, runs the fixups, and stores any error instead of raising it."""
        error: Exception | None = None
        sender = None
        for call in self._calls:
            try:
                sender = call.wait()
            except allrail.Error as cause:
                error = error or cause
        if self.recorded is not None:
            self.recorded.wait()
        with self._lock:
            if self._finished:
                return
            try:
                for fixup in () if error else self._fixups:
                    fixup()
            except Exception as cause:
                error = cause
            self._error = error
            self._sender = sender
            self._calls = ()
            self._fixups = ()
            self._finished = True
            promise = self._promise
        if promise is not None:
            self._complete(promise)

    def check(self) -> None:
        """Waits for the end, and raises any error."""
        self.finish()
        if self._error is not None:
            raise self._error

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To PyTorch, zero means no limit.
        if timeout and (seconds := timeout.total_seconds()) > 0:
            deadline = time.monotonic() + seconds
            for call in self._calls:
                if not call.wait_for(max(deadline - time.monotonic(), 0)):
                    raise allrail.TimeoutError(f"the wait timed out after {seconds:g}s")
        elif self.message_timeout is not None:
            for call in self._calls:
                if not call.wait_for(self.message_timeout):
                    call._time_out(self.message_timeout)
        if not self._finished:
            self.finish()
        if self._error is not None:
            raise self._error
        if self._future is not None:
            self._future.wait()  # Another thread may be just about to complete it.
        return True

    def is_completed(self) -> bool:
        if not self._finished and all(call.done() for call in self._calls):
            self.finish()
        return self._finished

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        self.wait()
        if self._sender is None:
            raise allrail.InvalidError("only a receive has a source rank")
        return self._sender

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        # A short call has often ended already, and then needs no watcher.
        self.is_completed()
        with self._lock:
            if self._future is not None:
                return self._future
            promise: Future[object] = Future(devices=list(self.devices))
            # C++ treats an exception from `set_exception` as a value, and DDP then crashes. An
            # exception that a callback raises is treated as an error.
            future: Future[list[Tensor]] = promise.then(_unwrap)
            if self.callbacks is not None:
                self.callbacks.follow(future)
            self._promise = promise
            self._future = future
            finished = self._finished
        if finished:
            self._complete(promise)
        else:
            self.watch()
        return future

    def _complete(self, promise: Future[object]) -> None:
        outputs = self._outputs
        if self._sender is not None:
            outputs = Received(outputs)
            outputs.sender = self._sender
        # The future makes its callbacks wait for the current streams, but the result is there.
        with off_the_programs_streams(self.devices):
            promise.set_result(self._error or outputs)


class EndedWork(Work):
    """The handle of a call that has succeeded already."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


def _interrupts() -> int:
    """The number of Ctrl-Cs so far, or -1 if the program has its own SIGINT handler."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return _native.interrupts() if usual else -1


def _unwrap(promise: Future[object]) -> list[Tensor]:
    outcome = promise.value()
    if isinstance(outcome, Exception):
        raise outcome
    assert isinstance(outcome, list)
    return outcome
