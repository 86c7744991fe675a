"""accelerate, which chooses Gloo by itself."""

import tiny
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = tiny.network()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
losses = []
for batch in tiny.batches(accelerator.process_index):
    loss = tiny.loss_of(model, batch)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(accelerator.gather(loss.detach()).mean())
tiny.report(losses)
accelerator.end_training()
