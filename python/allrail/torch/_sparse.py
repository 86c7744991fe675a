"""All-reduce of sparse tensors: every rank gathers all entries, and adds them up alike."""

import array
import functools
import itertools
import math
import zlib

import torch
from torch import Tensor

from allrail import Group, MismatchError, Pending, Queue
from allrail.torch._buffers import assign, capsule, on_host
from allrail.torch._staging.devices import record_stream
from allrail.torch._staging.queue import TensorQueue
from allrail.torch._work import Fixup


def all_reduce(queue: TensorQueue, tensors: list[Tensor], fixups: list[Fixup]) -> list[Pending]:
    """Adds up every rank's `tensors`, and gives each of them the total."""
    if not queue.earlier.devices:
        return _gather(queue.group, queue, tensors, fixups)

    def through_host_memory() -> None:
        own_fixups: list[Fixup] = []
        for call in _gather(queue.group, queue.direct(), tensors, own_fixups):
            call.wait()
        for fixup in own_fixups:
            fixup()
        # The new entries were allocated on allrail's stream, but the program uses them on its own.
        for tensor, stream in itertools.product(tensors, queue.earlier.streams):
            if tensor.device == stream.device:
                record_stream(tensor._indices(), stream)
                record_stream(tensor._values(), stream)

    return [queue.run(through_host_memory)]


def _gather(
    group: Group, queue: Queue, tensors: list[Tensor], fixups: list[Fixup]
) -> list[Pending]:
    """Waits for the ranks' numbers of entries, and queues the rest."""
    own = functools.reduce(torch.add, (each.detach().cpu() for each in tensors)).coalesce()
    dimensions = own.sparse_dim()
    entry = own.shape[own.sparse_dim() :]
    counts = _counts(group, queue, own)

    indices = torch.empty(sum(counts), dimensions, dtype=torch.int64, device="cpu")
    values = torch.empty(sum(counts), *entry, dtype=own.dtype, device="cpu")

    def gather(part: Tensor, whole: Tensor, width: int) -> Pending:
        sizes = [count * width for count in counts]
        return queue.all_gather(capsule(on_host(part)), capsule(whole), counts=sizes)

    def add_up() -> None:
        total = torch.sparse_coo_tensor(
            indices.t(), values, own.shape, device="cpu", check_invariants=True
        ).coalesce()
        for tensor in tensors:
            assign(tensor, total)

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
