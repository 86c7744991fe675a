"""Ray Train, on the backend that the first argument names."""

import json
import sys
from pathlib import Path

import ray
import tiny
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, prepare_model

RESULT = Path("outcome.json").absolute()


def train():
    model = prepare_model(tiny.network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rank = ray.train.get_context().get_world_rank()
    losses = []
    for batch in tiny.batches(rank):
        loss = tiny.loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if rank == 0:
        RESULT.write_text(json.dumps(tiny.outcome(losses)))


ray.init(num_cpus=3, include_dashboard=False)
TorchTrainer(
    train,
    torch_config=TorchConfig(backend=sys.argv[1]),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=str(Path.cwd())),
).fit()
print("\noutcome:", RESULT.read_text())
