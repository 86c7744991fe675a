"""One process of `race_recovery.py`. It trains ResNet-18, and logs each step that is committed."""

import itertools
import os
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from resnet import images, resnet18
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket, PrefixStore, TCPStore
from torch.distributed.rendezvous import rendezvous
from torch.utils.data import DataLoader, DistributedSampler

BATCH = 16
RANKS = 4
CHECKPOINT_SECONDS = 10

system, folder = sys.argv[1], Path(sys.argv[2])
torch.manual_seed(0)
dataset = images(2048)
network = resnet18()
optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)


def log(samples: int, members: int) -> None:
    with (folder / "log").open("a") as file:
        print(time.monotonic(), os.getpid(), samples, members, file=file)


def backward(model: nn.Module, batch: list[Tensor]) -> None:
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()  # type: ignore[no-untyped-call]


def batches(rank: int) -> Iterator[list[Tensor]]:
    loader = DataLoader(dataset, BATCH, sampler=DistributedSampler[int](dataset, RANKS, rank))
    return itertools.chain.from_iterable(itertools.repeat(loader))


def state() -> dict[str, Any]:
    return {"model": network.state_dict(), "optimizer": optimizer.state_dict()}


def load(saved: dict[str, Any]) -> None:
    network.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def with_allrail() -> None:
    import allrail.torch

    job = allrail.join(checkpoints=folder / "saved", checkpoint_interval=CHECKPOINT_SECONDS)
    loader = DataLoader(dataset, BATCH, sampler=allrail.torch.ElasticSampler(job, dataset))
    model = allrail.torch.ElasticDataParallel(job, network, optimizer, loader=loader)
    for _ in model.epochs(sys.maxsize):
        for batch in loader:
            optimizer.zero_grad()
            backward(model, batch)
            optimizer.step()
            if (step := model.step) and step.committed:
                log((step.number + 1) * BATCH * RANKS, step.size)


def with_torchft() -> None:
    import torchft

    replica = int(sys.argv[3])
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load,
        state,
        min_replica_size=1,
        replica_id=str(replica),
        store_addr=socket.gethostname(),
        store_port=store.port,
        rank=0,
        world_size=1,
    )

    def average(_: object, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        """torchft 0.2.0's own hook fails an assertion when a peer dies, which ends all replicas."""
        manager.allreduce(bucket.buffer()).wait()
        future = torch.futures.Future[Tensor]()
        future.set_result(bucket.buffer())
        return future

    torchft.DistributedDataParallel._comm_hook = staticmethod(average)
    model = torchft.DistributedDataParallel(manager, network)
    managed = torchft.Optimizer(manager, optimizer)
    for batch in batches(replica):
        before = manager.current_step()
        managed.zero_grad()
        backward(model, batch)
        managed.step()
        if manager.current_step() > before:
            log(manager.batches_committed() * BATCH, manager.num_participants())


def with_torchrun() -> None:
    # Gloo would read the addresses of the attempt before.
    store, rank, _ = next(rendezvous("env://"))
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    checkpoint = folder / "checkpoint"
    steps = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        load(saved)
        steps = saved["steps"]
    model = nn.parallel.DistributedDataParallel(network)
    saved_at = time.monotonic()
    for batch in batches(rank):
        optimizer.zero_grad()
        backward(model, batch)
        optimizer.step()
        steps += 1
        log(steps * BATCH * RANKS, RANKS)
        if rank == 0 and time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
            torch.save(state() | {"steps": steps}, folder / "draft")
            (folder / "draft").replace(checkpoint)
            saved_at = time.monotonic()


{"allrail": with_allrail, "torchft": with_torchft, "torchrun": with_torchrun}[system]()
