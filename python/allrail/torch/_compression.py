"""A DDP communication hook that compresses gradients between hosts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allrail import InvalidError, _native
from allrail.torch._backend import backend_of
from allrail.torch._feedback import Residuals


class CompressionState:
    """The state of `compression_hook` for one model. `compression` is "bf16" or "int8".

    `process_group` must be the model's, if that is not the default group.
    """

    def __init__(self, compression: str, process_group: dist.ProcessGroup | None = None) -> None:
        self.compression = _native.compression_name(compression)
        self.process_group = process_group
        self._residuals = Residuals()

    def __getstate__(self) -> dict[str, Any]:
        """DDP pickles its hook's state, but only on the default group, which cannot be pickled."""
        is_default = self.process_group is dist.group.WORLD
        group = None if is_default else self.process_group
        return vars(self) | {"process_group": group, "_residuals": Residuals()}


# DDP checks these annotations, and the name `bucket`.
def compression_hook(
    state: CompressionState, bucket: c10d.GradBucket
) -> torch.futures.Future[Tensor]:
    """Averages gradients with compression and error feedback.

    Register it with `model.register_comm_hook(CompressionState("int8"), compression_hook)`.
    """
    if not isinstance(state, CompressionState):
        raise InvalidError(f"compression_hook needs a CompressionState, but got {state!r}")
    group = state.process_group or dist.group.WORLD
    if group is None or (backend := backend_of(group)) is None:
        raise InvalidError("compression_hook needs a process group whose CPU backend is allrail")
    gradients = bucket.buffer()
    options = c10d.AllreduceOptions()
    if gradients.is_sparse:
        work = backend.allreduce([gradients.div_(group.size())], options)
    else:
        # DDP deals the parameters out to its buckets anew after the first step.
        contents = tuple(map(id, bucket.parameters()))
        residual = state._residuals.take(bucket.index(), contents, gradients)
        work = backend.compressed_mean((state.compression, residual), gradients, options)

    def finish(future: torch.futures.Future[list[Tensor]]) -> Tensor:
        (average,) = future.value()
        state._residuals.check(average.coalesce().values() if average.is_sparse else average)
        return average

    return work.get_future().then(finish)
