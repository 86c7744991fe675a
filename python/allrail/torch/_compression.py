"""A DDP communication hook that compresses gradients between hosts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from allrail import InvalidError, _native
from allrail.torch._backend import backend_of
from allrail.torch._feedback import Residuals


class CompressionState:
    """The state of `compression_hook` for `model`. `compression` is "bf16" or "int8"."""

    def __init__(self, model: DistributedDataParallel, compression: str) -> None:
        self.compression = _native.compression_name(compression)
        if self.compression == "none":
            raise InvalidError('the compression must be "bf16" or "int8": for none, use no hook')
        if not isinstance(group := getattr(model, "process_group", None), dist.ProcessGroup):
            raise InvalidError("CompressionState needs the model after DistributedDataParallel")
        if backend_of(group, model.device_type) is None:
            raise _wrong_backend(model.device_type)
        # DDP pickles this state with a model on the default group, but no group can be pickled.
        self._group = None if group is dist.group.WORLD else group
        self._residuals = Residuals()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_residuals": Residuals()}


# DDP checks these annotations, and the name `bucket`.
def compression_hook(
    state: CompressionState, bucket: c10d.GradBucket
) -> torch.futures.Future[Tensor]:
    """Averages gradients with compression and error feedback.

    Register it with `model.register_comm_hook(CompressionState(model, "int8"), compression_hook)`.
    """
    if not isinstance(state, CompressionState):
        raise InvalidError(f"compression_hook needs a CompressionState, but got {state!r}")
    if not isinstance(bucket, c10d.GradBucket):
        raise InvalidError('compression_hook needs buckets: optimize_ddp="python_reducer" has none')
    gradients = bucket.buffer()
    group = state._group or dist.group.WORLD
    if group is None or (backend := backend_of(group, gradients.device.type)) is None:
        raise _wrong_backend(gradients.device.type)
    options = c10d.AllreduceOptions()
    if gradients.is_sparse:
        work = backend.allreduce([gradients.div_(backend.size())], options)
    else:
        # DDP deals the parameters out to its buckets anew after the first step.
        contents = tuple(map(id, bucket.parameters()))
        residual = state._residuals.take(bucket.index(), contents, gradients)
        work = backend.compressed_mean(residual, gradients, state.compression, options)

    def finish(future: torch.futures.Future[list[Tensor]]) -> Tensor:
        (average,) = future.value()
        state._residuals.note_result(average.coalesce().values() if average.is_sparse else average)
        return average

    return work.get_future().then(finish)


def _wrong_backend(device_type: str) -> InvalidError:
    return InvalidError(
        f"compression needs a process group whose backend for {device_type} tensors is allrail"
    )
