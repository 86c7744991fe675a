"""The tiny models and data that each framework's program trains."""

import json

import torch
import torch.distributed as dist
from torch import nn

STEPS = 6


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def batches(rank):
    return torch.randn(STEPS, 4, 8, generator=torch.Generator().manual_seed(rank))


def loss_of(model, batch):
    return (model(batch) - batch).square().mean()


def language_model():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    return transformers.LlamaForCausalLM(config)


def tokens():
    return torch.randint(64, (8 * STEPS, 12), generator=torch.Generator().manual_seed(0))


def outcome(losses):
    """The losses, and whether it was allrail that carried the default group's calls."""
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    return {"losses": [float(loss) for loss in losses], "backend": backend.name()}


def report(losses):
    if dist.get_rank() == 0:
        print("\noutcome:", json.dumps(outcome(losses)), flush=True)
