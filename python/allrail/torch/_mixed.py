"""Restores the calls that PyTorch hides in a group such as "cpu:allrail,cuda:nccl".

Such a group must be of PyTorch's own class: in a subclass, `batch_isend_irecv` would not batch
NCCL's messages. But PyTorch wraps allrail's handles in one that forwards only `wait` and
`get_future`, and does not pass `gather_single` on.
"""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allrail.torch._backend import backend_of
from allrail.torch._work import Received

# The type of operation that such a wrapper reports. The built-in backends' handles name theirs.
_UNKNOWN = 100


def future_behind(work: dist.Work) -> Any:
    """The future of the handle that `work` wraps, if there is one."""
    if type(work) is dist.Work and work._get_op_type() == _UNKNOWN:  # type: ignore[attr-defined]
        try:
            return work.get_future()
        except RuntimeError:
            pass  # Another backend's handle may have no future.
    return None


@functools.cache
def restore_hidden_calls() -> None:
    """Wraps three methods of PyTorch's classes. They do as before for other backends."""
    work_class: Any = dist.Work
    group_class: Any = dist.ProcessGroup
    was_completed = work_class.is_completed
    own_source_rank = work_class._source_rank
    own_gather_single = group_class.gather_single

    def is_completed(work: dist.Work) -> bool:
        future = future_behind(work)
        return bool(was_completed(work) if future is None else future.done())

    def source_rank(work: dist.Work) -> int:
        future = future_behind(work)
        outputs = None if future is None else future.wait()
        return outputs.sender if isinstance(outputs, Received) else int(own_source_rank(work))

    def gather_single(group: Any, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or c10d.GatherOptions()
        if backend := backend_of(group, input.device.type):
            return backend.gather_single(output, input, opts)
        return own_gather_single(group, output, input, opts)

    work_class.is_completed = is_completed
    work_class._source_rank = work_class.source_rank = source_rank
    group_class.gather_single = group_class.gather_into_tensor = gather_single
