"""Lightning, on the backend that the first argument names."""

import sys

import lightning
import tiny
import torch
from lightning.pytorch.strategies import DDPStrategy

losses = []


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = tiny.network()

    def training_step(self, batch):
        loss = tiny.loss_of(self.network, batch)
        losses.append(self.all_gather(loss).mean())
        return loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(tiny.batches(self.global_rank), batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


strategy = DDPStrategy(process_group_backend=sys.argv[1])
options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
# Each rank has its own batches already.
options["use_distributed_sampler"] = False
lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **options).fit(Module())
tiny.report(losses)
