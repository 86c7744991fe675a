"""Two ranks sum a tensor of the simulated device over RDMA, through registered slots."""

import os
import re
import sys
from pathlib import Path

sys.path.append("integration/python/torch/device")

import simulated  # noqa: F401
import torch
import torch.distributed as dist

from allrail.torch import Options


def pinned_for_rdma():
    return int(re.search(r"VmPin:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


# Importing PyTorch takes the emulator long, so the ranks share that.
child = os.fork()
rank = int(child == 0)
options = Options(transport="rdma", rails="rxe0", link_timeout=5)
dist.init_process_group("allrail", "file:///tmp/store", rank=rank, world_size=2, pg_options=options)
pattern = torch.arange(7 << 20, dtype=torch.int32)
tensor = (pattern * (rank + 1)).to("sim")
before = pinned_for_rdma()
dist.all_reduce(tensor)
assert torch.equal(tensor.cpu(), pattern * 3)
assert pinned_for_rdma() - before >= torch.sim.pinned_bytes() == 32 << 20
dist.destroy_process_group()
assert child == 0 or os.waitpid(child, 0)[1] == 0
