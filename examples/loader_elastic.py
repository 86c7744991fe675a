"""`loader_ddp.py` made elastic, by changing five lines.

allrail run -n 4 --min-size 2 -- python examples/loader_elastic.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import allrail.torch

job = allrail.join()
torch.manual_seed(0)
features = torch.randn(4096, 32)
dataset = TensorDataset(features, features[:, :10].argmax(dim=1))
sampler = allrail.torch.ElasticSampler(job, dataset)
loader = DataLoader(dataset, batch_size=32, sampler=sampler)
network = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(network.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=5 * len(loader))
model = allrail.torch.ElasticDataParallel(job, network, optimizer, scheduler, loader=loader)

for epoch in model.epochs(5):
    sampler.set_epoch(epoch)
    for inputs, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
print(f"loss {nn.functional.cross_entropy(network(features), dataset.tensors[1]):.4f}")
