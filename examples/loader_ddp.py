"""An ordinary DDP script. `loader_elastic.py` is the same with five lines changed.

torchrun --nproc-per-node 4 examples/loader_ddp.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.distributed.init_process_group("allrail")
torch.manual_seed(0)
features = torch.randn(4096, 32)
dataset = TensorDataset(features, features[:, :10].argmax(dim=1))
sampler = torch.utils.data.DistributedSampler[int](dataset)
loader = DataLoader(dataset, batch_size=32, sampler=sampler)
network = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(network.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=5 * len(loader))
model = nn.parallel.DistributedDataParallel(network)

for epoch in range(5):
    sampler.set_epoch(epoch)
    for inputs, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
print(f"loss {nn.functional.cross_entropy(network(features), dataset.tensors[1]):.4f}")
