"""Trains a small classifier with DistributedDataParallel.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES = 32
CLASSES = 10
BATCH = 64


def train(steps: int) -> None:
    # The ranks start from different weights and see different data. DDP hands out rank 0's
    # weights, and averages the gradients.
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(
        nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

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
