"""A group's queue for plain CPU tensors and for chains."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from allrail import Group, Pending, Queue
from allrail.torch._room import WaitingQueue
from allrail.torch._staging.chain import Chain
from allrail.torch._staging.devices import EarlierWork
from allrail.torch._staging.pieces import Call, Plan
from allrail.torch._staging.stager import Stager, Task


class TensorQueue(Queue):
    """Its collectives follow what is on `streams` now, whenever they are made.

    With `cuts_cpu_tensors`, those go in pieces too, as they must if any rank's may be on a device.
    """

    def __init__(
        self,
        group: Group,
        stager: Stager,
        streams: Iterable[torch.Stream],
        *,
        cuts_cpu_tensors: bool,
        is_queued: bool = True,
    ) -> None:
        self.group = group
        self.earlier = EarlierWork(streams)
        self.is_queued = is_queued
        self._group = group._group
        self._stager = stager
        self._cuts_cpu_tensors = cuts_cpu_tensors

    def compress(self, compression: str) -> None:
        self.group = self.group.with_compression(compression)

    def direct(self, group: Group | None = None) -> Queue:
        """A queue that does not wait for the stager's tasks, for use within one."""
        return WaitingQueue(group or self.group, self._stager.staging.room, self._stager.key)

    def run(self, *steps: Callable[[], None], after: Sequence[Pending] = ()) -> Any:
        """Runs `steps` and their kernels in their turn, unless one of the calls `after` fails."""

        def run() -> None:
            _wait(after)
            with self._stager.pipeline.on_own_streams(self.earlier.devices):
                for step in steps:
                    step()

        return self._submit(run)

    def _call(self, *arguments: Any) -> Any:
        call = Call(*arguments)
        kinds = {type(call.input), type(call.output)}
        has_tensor = any(issubclass(kind, Tensor) for kind in kinds)
        if Chain in kinds or (self._cuts_cpu_tensors and has_tensor):
            plan = Plan(call, self.group.rank, self.group.size)
            if Chain in kinds or not (plan.is_one_piece or plan.is_in_place):
                return self._submit(partial(self._stage, plan))
            if not plan.is_one_piece:
                return self._start_in_turn(partial(self._start_slices, plan))
        return self._start_in_turn(partial(call.start, self.direct()))

    def _start_in_turn(self, start: Callable[[], Any]) -> Any:
        return start() if self._stager.is_idle() else self._submit(lambda: start().wait())

    def _submit(self, body: Callable[[], object]) -> Task:
        return self._stager.submit(body, self.earlier, self.is_queued)

    def _queues(self, plan: Plan) -> tuple[Queue, Queue]:
        shape = plan.shape()
        collectives = self.direct(None if shape is None else self.group.with_shape(shape))
        return collectives, WaitingQueue(self.group, self._stager.staging.room, None)

    def _stage(self, plan: Plan) -> None:
        pipeline = self._stager.pipeline
        devices = self.earlier.devices
        with pipeline.on_own_streams([] if plan.is_one_piece else devices):
            transfer = plan.transfer(*self._queues(plan))
        pipeline.run(transfer, self.group, is_pinned=bool(devices))

    def _start_slices(self, plan: Plan) -> "_Slices":
        """The pieces of a CPU tensor that is one block need no copy."""
        calls = []
        input, output = (_flat(values) for values in (plan.input, plan.output))
        with self._stager.staging.ending_job_on_failure():
            for piece in plan.pieces(*self._queues(plan)):
                (span,) = piece.reads or piece.writes
                source = input[span.start : span.stop]
                target = source if plan.input is plan.output else output[span.start : span.stop]
                calls += piece.start(source, target)
        return _Slices(calls)


def _flat(values: Tensor | Chain | None) -> Tensor:
    return values.detach().view(-1) if isinstance(values, Tensor) else torch.empty(0, device="cpu")


class _Slices:
    """Stands in for the native handle of a collective that was made in several."""

    def __init__(self, calls: list[Pending]) -> None:
        self._calls = calls

    def done(self) -> bool:
        return all(call.done() for call in self._calls)

    def wait_for(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(call.wait_for(max(deadline - time.monotonic(), 0)) for call in self._calls)

    def wait(self) -> None:
        _wait(self._calls)


def _wait(calls: Sequence[Pending]) -> None:
    for call in calls:
        call.wait()
