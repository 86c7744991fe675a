"""Averages gradients in buckets, each as soon as it is full."""

import array
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from allrail import InvalidError, MismatchError, Pending, RegroupedError, Step
from allrail.torch._buffers import check_device, readable
from allrail.torch._elastic.queues import Queues
from allrail.torch._feedback import Residuals
from allrail.torch._staging.devices import current_streams

# Longer buckets overlap less with the backward pass, and shorter ones need more calls.
_BUCKET_BYTES = 8 << 20


class _Bucket:
    """One buffer for the gradients of several parameters. They stay in it after the average."""

    def __init__(self, parameters: list[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.empty(sum(sizes), dtype=parameters[0].dtype, device=parameters[0].device)
        self.views = {
            # Fused optimizers need a gradient to be laid out like its parameter.
            parameter: part.as_strided(
                parameter.shape, torch.empty_like(parameter, device="meta").stride()
            )
            for parameter, part in zip(parameters, self.flat.split_with_sizes(sizes), strict=True)
        }
        self.missing = 0
        # The streams on which this round has filled it. Each layer may have its own.
        self.streams: set[torch.Stream] = set()


def _make_buckets(parameters: Sequence[Tensor]) -> list[_Bucket]:
    """In the order in which a backward pass is likely to fill them."""
    full: list[list[Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        check_device(parameter)
        kind = parameter.dtype, parameter.device
        members, size = filling.pop(kind, ([], 0))
        members.append(parameter)
        size += parameter.nbytes
        if size >= _BUCKET_BYTES:
            full.append(members)
        else:
            filling[kind] = members, size
    return [_Bucket(members) for members in full + [members for members, _ in filling.values()]]


class Reducer:
    """Each average is a round: `begin`, `add` for any of the gradients, and `finish`."""

    def __init__(self, parameters: list[Tensor], queues: Queues, compression: str) -> None:
        self._queues = queues
        self.parameters = parameters
        self._compression = compression
        self._residuals = None if compression == "none" else Residuals()
        self._buckets = _make_buckets(parameters)
        self._bucket_of = {p: bucket for bucket in self._buckets for p in bucket.views}
        self._added: set[Tensor] = set()
        self._calls: list[Pending] = []
        self._started = 0
        self._weight = 0.0
        self._has_failed = False
        # The step of the round that is under way.
        self.step: Step | None = None

    def is_for(self, parameters: list[Tensor]) -> bool:
        return list(map(id, parameters)) == list(map(id, self.parameters))

    def begin(self, step: Step, weight: float) -> None:
        """The members' weights must add up to one."""
        self.step = step
        self._weight = weight
        self._added.clear()
        self._started = 0
        self._has_failed = False
        for bucket in self._buckets:
            bucket.missing = len(bucket.views)
            bucket.streams.clear()

    def add(self, parameter: Tensor) -> None:
        """Takes a gradient that is complete, and starts the calls that were waiting for it."""
        if parameter in self._added:
            raise InvalidError(
                "a parameter got two gradients in one backward pass:"
                " checkpoint its layer with use_reentrant=False"
            )
        self._added.add(parameter)
        bucket = self._bucket_of[parameter]
        view = bucket.views[parameter]
        gradient = parameter.grad
        # The mean over no samples is NaN, which a weight of zero would not remove.
        if gradient is None or not self._weight:
            view.zero_()
        else:
            dense = gradient.to_dense() if gradient.is_sparse else gradient
            torch.mul(dense.detach() if dense.requires_grad else dense, self._weight, out=view)
        if gradient is not None:
            parameter.grad = view
        if not view.is_cpu:
            bucket.streams.update(current_streams([view]))
        bucket.missing -= 1
        # All members must make the calls in the same order.
        while self._started < len(self._buckets) and not self._buckets[self._started].missing:
            self._start(self._reduce_next_bucket)
            self._started += 1

    def finish(self, progress: Sequence[float] = ()) -> bool:
        """Returns whether the gradients are averaged. They are not if the members have changed.

        `progress` has numbers that must be the same on all members.
        """
        assert self.step is not None
        used = [p.grad is not None and self._weight > 0 for p in self.parameters]
        sums = array.array("d", [*progress, *used])
        if len(self._added) < len(self.parameters):
            for parameter in reversed(self.parameters):
                if parameter not in self._added:
                    self.add(parameter)
        self._start(lambda step: self._queues.of(step, [], is_queued=True).all_reduce(sums))
        size = self.step.size
        self.step = None
        while self._calls:
            try:
                self._calls.pop().wait()
            except RegroupedError:
                self._has_failed = True
        if self._has_failed:
            return False
        if self._residuals is not None:
            for bucket in self._buckets:
                self._residuals.note_result(bucket.flat)
        if not all(map(math.isclose, (total / size for total in sums), progress)):
            raise MismatchError(
                "the members are at different batches or learning rates: all must step the"
                " optimizer after the same batches, and give any scheduler to ElasticDataParallel."
                " A new member counts batches from zero"
            )
        for parameter, users in zip(self.parameters, sums[len(progress) :], strict=True):
            # With no gradient, the optimizer skips a parameter that no member has used.
            parameter.grad = self._bucket_of[parameter].views[parameter] if users else None
        return True

    def _reduce_next_bucket(self, step: Step) -> Pending:
        bucket = self._buckets[self._started]
        queue = self._queues.of(step, bucket.streams, is_queued=True)
        if self._residuals is None:
            return queue.all_reduce(readable(bucket.flat))
        # A new epoch follows a step that has failed, or gives this member other blocks to round.
        residual = self._residuals.take(self._started, step.epoch, bucket.flat)
        queue.compress(self._compression)
        return queue._all_reduce_with_feedback(readable(bucket.flat), "sum", residual)

    def _start(self, call: Callable[[Step], Pending]) -> None:
        assert self.step is not None
        try:
            self._calls.append(call(self.step))
        except RegroupedError:
            self._has_failed = True
