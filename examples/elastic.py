"""Trains a small classifier in a job whose members come and go.

allrail run -n 4 --min-size 2 -- python examples/elastic.py
"""

import argparse
import hashlib

import torch
from torch import nn

import allrail
from allrail.torch import ElasticDataParallel

FEATURES = 32
CLASSES = 10
BATCH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    data = torch.randn(16 * BATCH, FEATURES, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    with allrail.join() as job:
        trainer = ElasticDataParallel(job, model, optimizer)
        for step in trainer.steps(arguments.steps):
            # A step has the same batch however many take it, and each takes its part of that.
            batch = data[step.number % 16 * BATCH :][:BATCH]
            inputs = batch.tensor_split(step.size)[step.rank]
            loss = nn.functional.cross_entropy(model(inputs), inputs[:, :CLASSES].argmax(dim=1))
            loss.backward()  # type: ignore[no-untyped-call]
            committed = trainer.commit(step, weight=len(inputs))
            if committed and step.rank == 0 and step.number % 100 == 0:
                print(f"step {step.number} on {step.size} members: loss {loss.item():.4f}")

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"{job.name} ends with weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
