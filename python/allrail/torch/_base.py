"""The part of the backend that moves no tensors: timeouts, barriers, handles and shutting down."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Protocol

from torch import Tensor
from torch._C import _distributed_c10d as c10d

import allrail
from allrail import Group, Pending, Queue
from allrail.torch._callbacks import CallbackOrder
from allrail.torch._held import HeldWork, give_up
from allrail.torch._job import Job
from allrail.torch._order import Order
from allrail.torch._work import Step, Work

_NO_TIME = timedelta(0)
# A barrier that timed out stays open, so each has a name of its own. allrail limits their number.
_BARRIER_NAMES = 1 << 16
# PyTorch's debugging wrapper holds only the C++ half of a backend.
_in_use: set["Base"] = set()


class Options(Protocol):
    timeout: timedelta
    asyncOp: bool


class Latest(threading.local):
    """The last handle made on this thread. PyTorch hides it in a wrapper, which keeps it alive."""

    work: weakref.ref[Work] | None = None


class Base(c10d.Backend):
    # PyTorch recurses until it crashes when it reads one of these that a subclass leaves out.
    supports_coalescing = False
    supports_reconfigure = False
    supports_shrinking = False
    supports_splitting = False
    supports_time_estimate = False
    supports_window = False

    def __init__(self, job: Job, group: Group, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)
        self.job = job
        self.latest = Latest()
        self._owns_job = group is job.world
        self._handle: Group | None = group
        self._options = c10d.Backend.Options("allrail", timeout)
        self._order = Order()
        self._callbacks = CallbackOrder()
        job.backends.add(self)
        self._calls = 0
        self._barriers = 0
        self.set_timeout(timeout)
        _in_use.add(self)

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    def getBackendName(self) -> str:
        return "allrail"

    def set_timeout(self, timeout: timedelta) -> None:
        self._handle = self._group().with_timeout(timeout.total_seconds())
        self._options._timeout = timeout
        self._seconds = timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        self._calls = 0

    def barrier(self, opts: Options) -> Work:
        return self._in_turn(partial(self._barrier, opts), opts)

    def _barrier(self, opts: Options) -> Work:
        # The calls before it have ended when it has, but their results may not be in place yet.
        steps: list[Step] = [work.settle for work in self._order.copying()]
        return self._collective([self._group(opts).queue.barrier()], [], steps, opts)

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        """A timeout names all the ranks that are missing, whatever `wait_all_ranks` is."""
        self._barriers += 1
        self._group(opts).named_barrier(f"monitored barrier {self._barriers % _BARRIER_NAMES}")

    def make_held_calls(self) -> None:
        """Waits for the calls that are held back to be queued, as closing finishes only those."""
        program = self._callbacks.program
        self._callbacks.wait_for(lambda: not program.has_held_calls(), self._seconds)

    def shutdown(self) -> None:
        self.make_held_calls()
        self._handle = None
        self._order = Order()
        _in_use.discard(self)
        if self._owns_job:
            self.job.close()

    def abort(self) -> None:
        if self._handle is not None:
            self.job.world.abort("the process group was aborted")
            self.shutdown()

    def _group(self, opts: Options | None = None) -> Group:
        """The group, with the call's own timeout if it has one."""
        if (group := self._handle) is None:
            raise allrail.ClosedError("the process group has been destroyed")
        if opts is not None and self._callbacks.is_in_another_groups_callback():
            # Nothing orders it with the program's calls, so ranks must notice if they mix them up.
            group = group.with_shape([0])
        if opts is not None and (timeout := opts.timeout) >= _NO_TIME:
            return group.with_timeout(timeout.total_seconds())
        return group

    def _in_turn(self, call: Callable[[], Work], opts: Options) -> Work:
        """Makes a collective now, or else after those that earlier callbacks may make."""
        scope = self._callbacks.scope
        if scope.is_clear():
            return call()
        if not opts.asyncOp:
            if not self._callbacks.wait_for(scope.is_clear, self._seconds):
                give_up(self.job.lanes, self._seconds)
            return call()
        held = HeldWork(self.job.lanes, id(self), self._seconds)
        held.callbacks = self._callbacks
        scope.hold(partial(held.make, call))
        self.latest.work = weakref.ref(held)
        return held

    def _collective(
        self, calls: Sequence[Pending], outputs: list[Tensor], steps: list[Step], opts: Options
    ) -> Work:
        self._calls += 1
        # A group's collectives share a lane, so that callbacks run in the same order on all ranks.
        work = Work(calls, outputs, steps, self.job.lanes, id(self))
        work.callbacks = self._callbacks
        self.latest.work = weakref.ref(work)
        if not opts.asyncOp:
            work.wait()
            return work
        if outputs:
            self._order.add(outputs, calls, work if steps else None)
        if steps:
            work.watch()
        return work

    def _messages(self) -> Queue:
        """Where messages are queued. Their handles see to the timeout."""
        return self._group().with_timeout(math.inf).queue

    def _message(self, call: Pending, tensor: Tensor, steps: list[Step]) -> Work:
        # Messages end in any order, so none may queue behind another.
        work = Work([call], [tensor], steps, self.job.lanes, None)
        work.patience = self._seconds
        self.latest.work = weakref.ref(work)
        if steps:
            work.watch()
        return work
