"""Queues for a step's calls on tensors, which may be on an accelerator."""

import array
import weakref
from collections.abc import Callable, Iterable

import torch

from allrail import Step
from allrail.torch._staging.queue import TensorQueue
from allrail.torch._staging.stager import Stager
from allrail.torch._staging.tasks import Staging


class Queues:
    """One member's. Others may keep their models on another kind of device."""

    def __init__(self, uses_accelerator: Callable[[], bool]) -> None:
        staging = Staging(None)
        weakref.finalize(self, staging.close)
        self._stager = Stager(staging)
        self._epoch: int | None = None
        self._has_accelerators = False
        self._uses_accelerator = uses_accelerator

    def of(self, step: Step, streams: Iterable[torch.Stream], *, is_queued: bool) -> TensorQueue:
        """The first of an epoch asks whether any member uses an accelerator."""
        if step.epoch != self._epoch:
            flag = array.array("b", [self._uses_accelerator()])
            step.all_reduce(flag, "max")
            self._has_accelerators = bool(flag[0])
            self._epoch = step.epoch
        return TensorQueue(
            step,
            self._stager,
            streams,
            may_be_mixed=self._has_accelerators,
            is_queued=is_queued,
        )
