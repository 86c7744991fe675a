"""All-reduce of sparse tensors: every rank gathers all entries, and adds them up alike."""

import array
import math
import zlib

import torch
from torch import Tensor

from allrail import Group, MismatchError, Pending, Queue
from allrail.torch._buffers import assign, capsule, device_error, readable
from allrail.torch._work import Fixup


def all_reduce(group: Group, queue: Queue, tensor: Tensor, fixups: list[Fixup]) -> list[Pending]:
    """Waits for the ranks' numbers of entries, and queues the rest."""
    if not tensor.is_cpu:
        raise device_error(tensor)
    own = tensor.detach().coalesce()
    dimensions = own.sparse_dim()
    entry = own.shape[own.sparse_dim() :]
    counts = _counts(group, queue, own)

    indices = torch.empty(sum(counts), dimensions, dtype=torch.int64, device="cpu")
    values = torch.empty(sum(counts), *entry, dtype=own.dtype, device="cpu")

    def gather(part: Tensor, whole: Tensor, width: int) -> Pending:
        sizes = [count * width for count in counts]
        return queue.all_gather(capsule(readable(part)), capsule(whole), counts=sizes)

    def add_up() -> None:
        total = torch.sparse_coo_tensor(
            indices.t(), values, own.shape, device="cpu", check_invariants=True
        )
        assign(tensor, total.coalesce())

    fixups.append(add_up)
    return [
        gather(own.indices().t(), indices, dimensions),
        gather(own.values(), values, math.prod(entry)),
    ]


def _counts(group: Group, queue: Queue, tensor: Tensor) -> list[int]:
    form = f"{tensor.dtype}, shape {list(tensor.shape)} and sparse_dim {tensor.sparse_dim()}"
    own = array.array("q", [tensor._nnz(), zlib.crc32(form.encode())])
    every = own * group.size
    queue.all_gather(own, every).wait()
    if odd := [
        r for r, digest in zip(group.world_ranks, every[1::2], strict=True) if digest != own[1]
    ]:
        raise MismatchError(f"sparse all-reduce: this rank has {form}, unlike rank {odd[0]}", odd)
    return list(every[::2])
