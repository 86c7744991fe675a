"""A group's queue for plain CPU tensors and for chains."""

import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from allrail import Group, MismatchError, Pending, Queue
from allrail.torch._room import WaitingQueue
from allrail.torch._staging.chain import Chain
from allrail.torch._staging.devices import EarlierWork
from allrail.torch._staging.pieces import Call, Plan
from allrail.torch._staging.stager import Stager
from allrail.torch._staging.tasks import Task

# No other call has this shape, so none can be taken for the agreement.
_AGREEMENT_SHAPE = (0, 0)


class TensorQueue(Queue):
    """Its collectives follow what is on `streams` now, whenever they are made.

    `may_be_mixed` says that other ranks may pass device tensors where this one passes CPU tensors.
    """

    def __init__(
        self,
        group: Group,
        stager: Stager,
        streams: Iterable[torch.Stream],
        *,
        may_be_mixed: bool,
        is_queued: bool = True,
    ) -> None:
        self.group = group
        self.earlier = EarlierWork(streams)
        self.is_queued = is_queued
        self._group = group._group
        self._stager = stager
        self._may_be_mixed = may_be_mixed

    def compress(self, compression: str) -> None:
        self.group = self.group.with_compression(compression)

    def direct(self, group: Group | None = None) -> Queue:
        """A queue that does not wait for the stager's tasks, for use within one."""
        return WaitingQueue(group or self.group, self._stager.staging.room, self._stager.key)

    def run(self, *steps: Callable[[], None], after: Sequence[Pending] = ()) -> Any:
        """Runs `steps` and their kernels in their turn, unless one of the calls `after` fails."""

        def run() -> None:
            for call in after:
                call.wait()
            with self._stager.pipeline.on_own_streams(self.earlier.devices):
                for step in steps:
                    step()

        return self._submit(run)

    def _call(self, *arguments: Any) -> Any:
        call = Call(*arguments)
        buffers = call.input, call.output
        has_chain = any(isinstance(buffer, Chain) for buffer in buffers)
        if has_chain or (self._may_be_mixed and any(isinstance(b, Tensor) for b in buffers)):
            plan = Plan(call.with_aliases(), self.group.rank, self.group.size)
            if has_chain or not plan.is_one_piece:
                return self._submit(partial(self._stage, plan))
        if self._stager.is_idle():
            return call.start(self.direct())
        call = call.with_aliases()
        return self._submit(lambda: call.start(self.direct()).wait())

    def _submit(self, body: Callable[[], object]) -> Task:
        return self._stager.submit(body, self.earlier, self.is_queued)

    def _stage(self, plan: Plan) -> None:
        pipeline = self._stager.pipeline
        devices = self.earlier.devices
        if plan.is_one_piece:
            pipeline.run(plan.transfer(self.direct(), plan.longest), self.group, bool(devices))
            return
        longest = self._agree_on_pieces(plan)
        with self._stager.staging.working():
            if longest is None:
                plan.call.start(self.direct()).wait()
                return
            # With the shape, a mismatch names the sizes of whole blocks.
            queue = self.direct(self.group.with_shape([plan.longest]))
            with pipeline.on_own_streams(devices):
                transfer = plan.transfer(queue, longest)
            pipeline.run(transfer, self.group, bool(devices))

    def _agree_on_pieces(self, plan: Plan) -> int | None:
        """The longest block of any rank, or None if all have CPU tensors, which need no pieces."""
        facts = array.array("q", [bool(self.earlier.devices), plan.longest])
        try:
            self.direct(self.group.with_shape(_AGREEMENT_SHAPE)).all_reduce(facts, "max").wait()
        except MismatchError as error:
            raise MismatchError(
                f"this rank's {plan.call.operation} has blocks of up to {plan.longest} elements,"
                " but another rank made a shorter or a different call. This rank began with an"
                f" all-reduce of two i64, to agree on pieces: {error}",
                error.ranks,
            ) from None
        has_device, longest = facts
        return longest if has_device else None
