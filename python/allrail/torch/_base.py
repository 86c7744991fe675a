"""The part of the backend that moves no tensors: timeouts, barriers, handles and shutting down."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

import allrail
from allrail import Group, Op, Pending, Queue
from allrail._communicator import Setting
from allrail.torch import _profiler
from allrail.torch._buffers import tensors_in
from allrail.torch._callbacks import CallbackOrder
from allrail.torch._copy_order import CopyOrder
from allrail.torch._held import HeldWork, abort_held_call
from allrail.torch._job import TorchJob
from allrail.torch._layout import resolving_lazy_views
from allrail.torch._options import settings_of
from allrail.torch._room import WaitingQueue
from allrail.torch._staging.devices import current_streams
from allrail.torch._staging.pieces import is_one_piece
from allrail.torch._staging.queue import TensorQueue
from allrail.torch._staging.stager import Stager
from allrail.torch._versions import HIDES_CALLS, TorchBackend, is_queued
from allrail.torch._work import EndedWork, Fixup, Work

_NO_TIME = timedelta(0)
# Whether PyTorch notes each handle, so that compiled code can wait for it.
_registers_handles = c10d._allow_inflight_collective_as_graph_input
# A barrier that timed out stays open, so each barrier gets a new name. Names are reused after this
# many, because allrail limits their number.
_BARRIER_NAMES = 1 << 16
# Keeps backends alive, since PyTorch's debugging wrapper holds only their C++ half.
_in_use: set["BackendBase"] = set()


class Options(Protocol):
    timeout: timedelta


class LatestWork(threading.local):
    """The last handle made on this thread. PyTorch hides it in a wrapper, which keeps it alive."""

    work: weakref.ref[Work] | None = None


class BackendBase(TorchBackend):  # type: ignore[misc]
    supports_splitting = True
    supports_shrinking = True
    supports_reconfigure = False
    # Whether a rank may pass device tensors to a call to which this one passes CPU tensors.
    takes_all_devices = False
    _why_closed = "the process group has been destroyed"

    def __init__(
        self, job: TorchJob, group: Group, timeout: timedelta, replaces_gloo: bool
    ) -> None:
        super().__init__(group.rank, group.size)
        self.replaces_gloo = replaces_gloo
        # The name under which the program and the profiler know this backend.
        self.label = "gloo" if replaces_gloo else "allrail"
        self.latest = LatestWork()
        self._options = c10d.Backend.Options("allrail", timeout)
        self.attach(job, group, timeout)

    def attach(self, job: TorchJob, group: Group, timeout: timedelta) -> None:
        """Makes all later calls in `group`."""
        self.job = job
        self.owns_job = group is job.world
        # `rank()` takes a microsecond, since PyTorch looks for an override.
        self.group_rank = group.rank
        # The rank with which each of the group's ranks has joined the job. Errors name those.
        self.members = group.world_ranks
        # Blocking calls share this handle, which has no result. A new one costs as much as a call.
        self._done = EndedWork((), [], (), job.watchers, None)
        self._handle: Group | None = group
        self._copy_order = CopyOrder()
        self._callbacks = CallbackOrder()
        self._stager = Stager(job.staging)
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
        # Messages have no timeout of their own, because their handles enforce one.
        self._untimed: Group | None = self._handle.with_timeout(math.inf)
        self.timeout = self._options._timeout = timeout
        self._seconds = timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        self._calls = 0

    def try_on_plain_tensors(
        self, opts: Options, operation: str, input: object, output: Any, op: Op, root: int | None
    ) -> Work | None:
        """Makes a collective, unless it needs a copy or must wait for one or for a callback."""
        queued = is_queued(opts)
        if (group := self._handle) is None or opts.timeout >= _NO_TIME:
            return None
        if not self._callbacks.is_idle() or (queued and _registers_handles()):
            return None
        if self.job.has_accelerators and not self._needs_no_staging(operation, input, output):
            return None
        # A blocking call may take lists, which it copies.
        if self._copy_order.may_conflict(copies=not queued):
            return None
        try:
            call = group._group.try_call_on_tensors(operation, input, output, op, root, queued)
        except (allrail.InvalidError, allrail.LimitError):
            # The general path copies the tensor, waits for room, or says what is wrong.
            return None
        if call is None:
            return None
        if queued:
            self.job.staging.room.latest[self._stager.key] = call
            return self._work([call], [] if output is None else [output], [], queued=True)
        self._calls += 1
        return self._done

    def _needs_no_staging(self, operation: str, *buffers: object) -> bool:
        ranks = len(self.members)
        return self._stager.is_idle() and all(
            tensor.is_cpu and (not self.takes_all_devices or is_one_piece(operation, tensor, ranks))
            for tensor in tensors_in(buffers)
        )

    def barrier(self, opts: Options) -> Work:
        queue = self._queue(opts, [])
        call = partial(self._barrier, queue)
        return self._call_in_order(partial(self._profile, "barrier", [], call, id(self)), queue)

    def _barrier(self, queue: TensorQueue) -> Work:
        # When the barrier ends, earlier calls have ended too, but may not have copied back yet.
        fixups: list[Fixup] = [work.finish for work in self._copy_order.copying()]
        return self._collective(queue, [queue.barrier()], [], fixups)

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        """A timeout names all the ranks that are missing, whatever `wait_all_ranks` is."""
        self._barriers += 1
        self._group(opts).named_barrier(f"monitored barrier {self._barriers % _BARRIER_NAMES}")

    def part(
        self,
        store: c10d.Store,
        ranks: list[int],
        timeout: timedelta | None,
        settings: dict[str, Setting],
    ) -> Self | None:
        """The backend of a group of these ranks of this one, or None if this rank is not in it."""
        if not all(0 <= rank < self.size() for rank in ranks):
            raise allrail.InvalidError(f"a group of {self.size()} ranks cannot be split to {ranks}")
        if self.group_rank not in ranks:
            return None
        timeout = timeout or self.timeout
        if settings:
            rank = ranks.index(self.group_rank)
            job = TorchJob(store, rank, len(ranks), timeout, settings, is_default=False)
            return type(self)(job, job.world, timeout, self.replaces_gloo)
        return type(self)(self.job, self._group().subgroup(ranks), timeout, self.replaces_gloo)

    def split(self, store: c10d.Store, ranks: list[int], opts: c10d.Backend.Options) -> Self | None:
        """PyTorch calls this to split a group that has another backend too."""
        backend = self.part(store, ranks, opts._timeout, {})
        if backend is None and HIDES_CALLS:
            # PyTorch would crash.
            raise allrail.InvalidError(
                "before PyTorch 2.16, split_ranks must name every rank of a group with two backends"
            )
        return backend

    def shrink(self, ranks_to_exclude: list[int], flags: int = 0, options: object = None) -> Self:
        """The backend of a group without these ranks, which may be dead."""
        if settings_of(options):
            raise allrail.InvalidError("a shrunk group keeps its links, so it takes no settings")
        group = self._group()
        staying = [rank for rank in range(group.size) if rank not in ranks_to_exclude]
        if not flags:
            self._await_calls()
        if self.owns_job:
            self.job.shrink([self.members[rank] for rank in staying], self._seconds)
            group = self.job.world
        else:
            # If a rank has died, the whole job has failed. Only the default group can mend that.
            group = group.subgroup(staying)
        return type(self)(self.job, group, self.timeout, self.replaces_gloo)

    def _await_calls(self) -> None:
        self.make_held_calls()
        self._stager.finish()
        if (latest := self.job.staging.room.latest.get(self._stager.key)) is not None:
            latest.wait_for(self._seconds)

    def perform_nocolor_split(self, device: object) -> None:
        """PyTorch may call this on the ranks that a new group leaves out."""

    def eager_connect_single_device(self, device: object) -> None:
        """PyTorch calls this if the program gives a `device_id`. The links are open already."""

    def make_held_calls(self) -> None:
        """Waits until the held calls are queued, since closing finishes only queued calls."""
        program = self._callbacks.program
        self._callbacks.wait_for(lambda: not program.has_held_calls(), self._seconds)

    def shutdown(self) -> None:
        self.make_held_calls()
        owns_job = self.owns_job
        self.detach()
        if owns_job:
            self.job.close()

    def detach(self) -> None:
        """Refuses all later calls, and leaves the job to other backends."""
        self._handle = None
        self._untimed = None
        self.owns_job = False
        self._copy_order = CopyOrder()
        self.job.staging.room.latest.pop(self._stager.key, None)
        _in_use.discard(self)

    def abort(self) -> None:
        if self._handle is not None:
            self.job.communicator.abort("the process group was aborted")
            self.shutdown()

    def _group(self, opts: Options | None = None) -> Group:
        """The group, with the call's own timeout if it has one."""
        if (group := self._handle) is None:
            raise allrail.ClosedError(self._why_closed)
        if opts is not None and self._callbacks.is_in_another_groups_callback():
            # This call may race with the program's. The shape makes a mix-up fail as a mismatch.
            group = group.with_shape([0])
        if opts is not None and (timeout := opts.timeout) >= _NO_TIME:
            return group.with_timeout(timeout.total_seconds())
        return group

    def _queue(self, opts: Options, tensors: Iterable[Tensor]) -> TensorQueue:
        return TensorQueue(
            self._group(opts),
            self._stager,
            current_streams(tensors),
            may_be_mixed=self.takes_all_devices and self.job.has_accelerators,
            is_queued=is_queued(opts),
        )

    def _profile(
        self, name: str, inputs: object, call: Callable[[], Work], watcher: int | None
    ) -> Work:
        """Makes a call, and shows it to the profiler if that is running."""
        if not _profiler.is_profiling():
            return call()
        event = f"{self.label}:{name}"
        return _profiler.record(event, tensors_in([inputs]), call, self.job.watchers, watcher)

    # A collective may do arithmetic on its tensors, and run the callbacks of earlier calls.
    @resolving_lazy_views()
    def _call_in_order(self, call: Callable[[], Work], queue: TensorQueue) -> Work:
        """Makes a collective, or holds it back until earlier callbacks have returned."""
        scope = self._callbacks.scope
        if scope.is_unblocked():
            return call()
        if not queue.is_queued:
            if not self._callbacks.wait_for(scope.is_unblocked, self._seconds):
                abort_held_call(self.job.watchers, self._seconds)
            return call()
        held = HeldWork(self.job.watchers, id(self), self._seconds)
        held.callbacks = self._callbacks
        held.devices = queue.earlier.devices
        scope.hold(partial(held.make, call))
        self.latest.work = weakref.ref(held)
        return held

    def _collective(
        self, queue: TensorQueue, calls: list[Pending], outputs: list[Tensor], fixups: list[Fixup]
    ) -> Work:
        if (devices := queue.earlier.devices) and fixups:
            calls = [*calls, queue.run(*fixups, after=calls)]
            fixups = []
        return self._work(calls, outputs, fixups, queued=queue.is_queued, devices=devices)

    def _work(
        self,
        calls: Sequence[Pending],
        outputs: list[Tensor],
        fixups: list[Fixup],
        *,
        queued: bool,
        devices: Sequence[torch.device] = (),
    ) -> Work:
        self._calls += 1
        # A group's collectives share one watcher, so callbacks run in the same order on all ranks.
        work = Work(calls, outputs, fixups, self.job.watchers, id(self))
        work.callbacks = self._callbacks
        work.devices = devices
        self.latest.work = weakref.ref(work)
        if not queued:
            work.wait()
            return work
        if outputs and (fixups or not calls[-1].done()):
            self._copy_order.add(outputs, calls, work if fixups else None)
        if fixups:
            work.watch()
        return work

    def _messages(self) -> Queue:
        return WaitingQueue(self._untimed or self._group(), self.job.staging.room, None)

    def _message(self, call: Pending, tensor: Tensor, fixups: list[Fixup]) -> Work:
        # Messages end in any order, so each gets a watcher of its own.
        work = Work([call], [tensor], fixups, self.job.watchers, None)
        work.message_timeout = self._seconds
        work.devices = [] if tensor.is_cpu else [tensor.device]
        self.latest.work = weakref.ref(work)
        if fixups:
            work.watch()
        return work


# PyTorch recurses until it crashes when it reads a `supports_` property that a subclass leaves out.
for _name, _value in vars(c10d.Backend).items():
    if "supports_" in _name and isinstance(_value, property) and _name not in vars(BackendBase):
        setattr(BackendBase, _name, False)
