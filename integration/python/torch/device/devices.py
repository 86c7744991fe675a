"""The device under test: the simulated one, or with TEST_DEVICE=cuda the first GPU.

Ranks are forked, so the process that runs pytest must neither use it nor run a backward pass.
"""

import contextlib
import os
from unittest import mock

import pytest
import torch

IS_SIMULATED = os.environ.get("TEST_DEVICE", "sim") == "sim"
if IS_SIMULATED:
    import simulated as module
else:
    module = torch.cuda

# Not the first simulated device, on which every thread starts.
DEVICE = torch.device("sim:1" if IS_SIMULATED else "cuda:0")
simulated_only = pytest.mark.skipif(not IS_SIMULATED, reason="it inspects the simulated device")
# Earlier versions may lack FSDP2's and the functional collectives' operators for a third party.
needs_operators = pytest.mark.since("2.11" if IS_SIMULATED else "2.7")
_CYCLES_PER_SECOND = 1_500_000_000


def pieces_of(size):
    """Makes pieces so short that small tensors have many."""
    return mock.patch("allrail.torch._staging.pieces.PIECE_BYTES", size)


def new_stream():
    return torch.Stream(DEVICE)


def delay():
    """Makes the current stream's next work late. The simulated device's always is."""
    if not IS_SIMULATED:
        torch.cuda._sleep(_CYCLES_PER_SECOND // 20)


def late(values):
    """A tensor that has these values only once the current stream has caught up."""
    source = values.to(DEVICE)
    tensor = torch.full(values.shape, -1, dtype=values.dtype).to(DEVICE)
    torch.accelerator.synchronize(DEVICE)
    delay()
    return tensor.copy_(source)


@contextlib.contextmanager
def stalled():
    """What this block queues on the current stream runs after it. On a GPU, it must be short."""
    if not IS_SIMULATED:
        torch.cuda._sleep(3 * _CYCLES_PER_SECOND)
        yield
        return
    module.set_stalled(DEVICE.index, True)
    try:
        yield
    finally:
        module.set_stalled(DEVICE.index, False)
