"""Trains a small classifier with FSDP2, each rank holding a shard of every parameter.

torchrun --nproc-per-node 2 examples/fsdp2.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FEATURES = 32
CLASSES = 10
BATCH = 64


def train(steps: int) -> None:
    # Each rank keeps its shard of the weights that it made, so all of them use one seed.
    torch.manual_seed(0)
    first = nn.Linear(FEATURES, 128)
    last = nn.Linear(128, CLASSES)
    model = nn.Sequential(first, nn.ReLU(), last)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (first, last, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(steps):
        inputs = torch.randn(BATCH, FEATURES)
        labels = inputs[:, :CLASSES].argmax(dim=1)
        loss = nn.CrossEntropyLoss()(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step} loss {total.item() / dist.get_world_size():.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="allrail")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    dist.init_process_group(arguments.backend)
    train(arguments.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
