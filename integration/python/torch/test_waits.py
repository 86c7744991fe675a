"""When a timeout starts, and what ends a wait inside PyTorch."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workers import PATIENCE, job, on_every_rank

import allrail


def test_a_messages_timeout_runs_only_while_it_is_waited_for():
    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.2))
        tensor = torch.zeros(5_000_000)
        if rank == 0:
            with pytest.raises(allrail.TimeoutError, match=r"after 200ms.*rank 1 did not send"):
                dist.recv(tensor, 1, group)
            work = dist.irecv(tensor, 1, group)
        dist.barrier()
        if rank == 1:
            time.sleep(1)
            work = dist.isend(tensor + 1, 0, group)
        work.wait(timedelta(seconds=PATIENCE))
        assert tensor.mean() == 1 - rank

    job(2, body)


def test_ctrl_c_ends_a_backward_pass_that_waits_for_a_peer():
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                try:
                    loss.backward()
                finally:
                    # Python may run the handler only after the pass has raised its own error.
                    time.sleep(0)
        else:
            with pytest.raises(allrail.AbortedError, match="rank 0 aborted: interrupted by Key"):
                dist.recv(torch.zeros(1), 0)

    job(2, body)


@pytest.mark.since("2.8")
@on_every_rank
def test_a_blocking_call_on_the_group_itself_has_a_handle_and_takes_a_misaligned_tensor():
    options = dist.AllreduceOptions()
    options.asyncOp = False
    for offset in (0, 1):
        tensor = torch.frombuffer(bytearray(17), dtype=torch.float32, count=4, offset=offset)
        assert dist.group.WORLD.allreduce([tensor.fill_(1)], options).wait()
        assert tensor.tolist() == [dist.get_world_size()] * 4
