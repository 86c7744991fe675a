"""PyTorch's handle for a call that may still be running."""

import signal
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from functools import partial

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import allrail
from allrail import Pending, _native
from allrail.torch._callbacks import CallbackOrder
from allrail.torch._lanes import Lanes

Step = Callable[[], None]
_SLICE_SECONDS = 0.25


class Work(dist.Work):
    """Queued calls, and the steps that put their results where the caller wants them.

    Whichever thread first sees the calls end takes the steps and completes the future.
    """

    # Defaults of the class cost a small call nothing.
    _settled = False
    _watched = False
    _error: Exception | None = None
    _sender: int | None = None
    # As in Gloo, a message's timeout runs only while somebody waits for it, or has its future.
    patience: float | None = None
    # A collective's group keeps the calls of its future's callbacks in order.
    callbacks: CallbackOrder | None = None
    _promise: Future[object] | None = None
    _future: Future[list[Tensor]] | None = None

    def __init__(
        self,
        calls: Sequence[Pending],
        outputs: list[Tensor],
        steps: Sequence[Step],
        lanes: Lanes,
        lane: Hashable | None,
    ) -> None:
        super().__init__()
        self._calls = calls
        self._outputs = outputs
        self._steps = steps
        self._lanes = lanes
        self._lane = lane
        self._lock = threading.Lock()

    @property
    def is_settled(self) -> bool:
        return self._settled

    def watch(self) -> None:
        """Sees that it is settled even if nobody waits for it."""
        if not self._watched:
            self._watched = True
            self._lanes.add(self._lane, partial(self._see_through, _interrupts()))

    def _see_through(self, interrupts: int) -> None:
        # A thread that waits for a future, as DDP's backward pass does, cannot see Ctrl-C itself.
        since = time.monotonic()
        while not all(call.wait_for(_SLICE_SECONDS) for call in self._calls):
            if self._future is None:
                since = time.monotonic()
            elif _interrupts() > interrupts >= 0:
                self._lanes.abort("interrupted by KeyboardInterrupt")
                break
            elif self.patience is not None and time.monotonic() - since >= self.patience:
                for call in self._calls:
                    call._time_out(self.patience)
        self.settle()

    def settle(self) -> None:
        """Waits for the end, and keeps any error for those who ask."""
        error: Exception | None = None
        sender = None
        for call in self._calls:
            try:
                sender = call.wait()
            except allrail.Error as cause:
                error = error or cause
        with self._lock:
            if self._settled:
                return
            try:
                for step in () if error else self._steps:
                    step()
            except Exception as cause:
                error = cause
            self._error = error
            self._sender = sender
            self._calls = ()
            self._steps = ()
            self._settled = True
            promise = self._promise
        if promise is not None:
            self._keep(promise)

    def check(self) -> None:
        """Waits for the end, and raises any error."""
        self.settle()
        if self._error is not None:
            raise self._error

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To PyTorch, zero means no limit.
        if timeout and (seconds := timeout.total_seconds()) > 0:
            deadline = time.monotonic() + seconds
            for call in self._calls:
                if not call.wait_for(max(deadline - time.monotonic(), 0)):
                    raise allrail.TimeoutError(f"the wait timed out after {seconds:g}s")
        elif self.patience is not None:
            for call in self._calls:
                if not call.wait_for(self.patience):
                    call._time_out(self.patience)
        if not self._settled:
            self.settle()
        if self._error is not None:
            raise self._error
        if self._future is not None:
            self._future.wait()  # Another thread may be just about to complete it.
        return True

    def is_completed(self) -> bool:
        if not self._settled and all(call.done() for call in self._calls):
            self.settle()
        return self._settled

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
        with self._lock:
            if self._future is not None:
                return self._future
            promise: Future[object] = Future()
            # C++ takes the exception of `set_exception` for a value, and DDP then crashes. One
            # that a callback raises is a real error.
            future: Future[list[Tensor]] = promise.then(_unwrap)
            if self.callbacks is not None:
                self.callbacks.follow(future)
            self._promise = promise
            self._future = future
            settled = self._settled
        if settled:
            self._keep(promise)
        else:
            self.watch()
        return future

    def _keep(self, promise: Future[object]) -> None:
        promise.set_result(self._error or self._outputs)


def _interrupts() -> int:
    """How often Ctrl-C has come, or -1 if the program handles that in its own way."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return _native.interrupts() if usual else -1


def _unwrap(promise: Future[object]) -> list[Tensor]:
    outcome = promise.value()
    if isinstance(outcome, Exception):
        raise outcome
    assert isinstance(outcome, list)
    return outcome
