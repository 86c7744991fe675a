"""DeepSpeed, on the backend and at the ZeRO stage that the arguments name."""

import sys

import deepspeed
import tiny
import torch

deepspeed.init_distributed(dist_backend=sys.argv[1])
model = tiny.network()
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": int(sys.argv[2])}}
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
losses = []
for batch in tiny.batches(engine.global_rank):
    loss = tiny.loss_of(engine, batch)
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
tiny.report(losses)
