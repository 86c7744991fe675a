"""torchft's DDP, HSDP and DiLoCo on allrail, with a replica that is killed and started again."""

import multiprocessing
import os
import signal
import subprocess
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # Else each process would import it.
import torch.distributed as dist
import torchft
from ports import free_port
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchft.local_sgd import DiLoCo
from torchft.process_group import ManagedProcessGroup

from allrail.torch.torchft import ProcessGroupAllrail

FORK = multiprocessing.get_context("fork")
REPLICAS = 3
PATIENCE = timedelta(seconds=60)
torch.set_num_threads(1)


@pytest.fixture
def lighthouse():
    address = f"127.0.0.1:{free_port()}"
    command = ["torchft_lighthouse", "--bind", address]
    command += ["--min_replicas=2", "--join_timeout_ms=5000", "--heartbeat_timeout_ms=1500"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        yield f"http://{address}"
        server.kill()


def average(manager, bucket):
    """torchft 0.2.0's own DDP hook fails an assertion when a peer dies, on Gloo too."""
    manager.allreduce(bucket.buffer()).wait()
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


torchft.DistributedDataParallel._comm_hook = staticmethod(average)


def local_parts(model):
    return [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]


def train(flow, replica, rank, ranks, port, lighthouse, before_all_reduce, should_stop):
    """Returns this rank's weights, and the sizes of the quorums that it has committed steps in."""
    store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
    dist.init_process_group("allrail", store=store, rank=rank, world_size=ranks)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    if flow == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    @torch.no_grad()
    def load(state):
        for own, given in zip(local_parts(model), state, strict=True):
            own.copy_(given)

    group = ProcessGroupAllrail(PATIENCE)
    manager = torchft.Manager(
        group,
        load,
        lambda: [part.detach() for part in local_parts(model)],
        min_replica_size=2,
        use_async_quorum=False,
        replica_id=str(replica),
        store_addr="127.0.0.1",
        store_port=port,
        rank=rank,
        world_size=ranks,
        lighthouse_addr=lighthouse,
    )
    all_reduce = manager.allreduce
    manager.allreduce = lambda *given, **named: before_all_reduce() or all_reduce(*given, **named)
    forward = model
    if flow == "diloco":
        outer = torch.optim.SGD(model.parameters(), lr=0.7)
        DiLoCo(manager, [model], optimizer, outer, sync_every=2, pin_memory=False).__enter__()
    else:
        optimizer = torchft.Optimizer(manager, optimizer)
    if flow == "ddp":
        forward = torchft.DistributedDataParallel(manager, model)
    if flow == "hsdp":
        across = ManagedProcessGroup(manager)
        model.set_all_reduce_hook(lambda part: dist.all_reduce(part, dist.ReduceOp.AVG, across))

    torch.manual_seed(replica * ranks + rank)
    quorums = []
    while True:
        before = manager.current_step()
        optimizer.zero_grad()
        inputs = torch.randn(8, 16)
        loss = (forward(inputs) - inputs[:, :4]).square().mean()
        loss.backward()
        optimizer.step()
        if manager.current_step() > before:
            quorums.append((manager.num_participants(), id(group._group._backend.job)))
            if should_stop(manager.current_step(), manager.num_participants()):
                break
    manager.shutdown(wait=False)
    group.shutdown()
    return [part.detach() for part in local_parts(model)], quorums, loss.item()


@pytest.mark.parametrize("flow", ["ddp", "hsdp", "diloco"])
def test_a_killed_replica_is_left_out_and_then_healed(flow, lighthouse, tmp_path):
    ranks = 2 if flow == "hsdp" else 1
    steps_without = FORK.RawValue("q", 0)
    last_step = FORK.RawValue("q", 0)

    def run(replica, rank, port, is_doomed):
        whole_steps = 0

        def should_stop(step, size):
            nonlocal whole_steps
            whole_steps += size == REPLICAS
            steps_without.value += last_step.value == -1 and size < REPLICAS
            if (replica, rank, is_doomed, whole_steps) == (0, 0, False, 1):
                last_step.value = step + 100
            return step == last_step.value

        def before_all_reduce():
            # The quorum has this replica, so the others' calls fail.
            if is_doomed and whole_steps >= 5:
                last_step.value = -1
                os.kill(os.getpid(), signal.SIGKILL)

        outcome = train(
            flow, replica, rank, ranks, port, lighthouse, before_all_reduce, should_stop
        )
        torch.save(outcome, tmp_path / f"{replica}-{rank}")

    def start(replica, is_doomed=False):
        port = free_port()
        group = [FORK.Process(target=run, args=(replica, r, port, is_doomed)) for r in range(ranks)]
        for process in group:
            process.start()
        return group

    processes = start(0, is_doomed=True) + start(1) + start(2)
    deadline = time.monotonic() + 2 * PATIENCE.total_seconds()
    try:
        while steps_without.value < 10:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        processes += start(0)
        for process in processes:
            process.join(deadline - time.monotonic())
        codes = [process.exitcode for process in processes]
        assert codes == [-signal.SIGKILL] * ranks + [0] * REPLICAS * ranks
    finally:
        for process in processes:
            process.kill()

    for rank in range(ranks):
        outcomes = [torch.load(tmp_path / f"{replica}-{rank}") for replica in range(REPLICAS)]
        for weights, _, loss in outcomes:
            torch.testing.assert_close(weights, outcomes[0][0], rtol=0, atol=0)
            assert loss < 0.5
        # The survivors have gone on in the job that had the killed replica, and so on its links.
        quorums = list(dict.fromkeys(outcomes[1][1]))
        whole = next(quorum for quorum in quorums if quorum[0] == REPLICAS)
        assert quorums[quorums.index(whole) + 1] == (REPLICAS - 1, whole[1])
