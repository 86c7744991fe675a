"""Trains a small language model under DDP with and without compression, and draws the losses.

Three network namespaces at 200 Mbit/s stand for hosts, so it needs root and iproute2. The text is
the Python language reference, as `help()` shows it.
"""

import json
import pydoc_data.topics
import statistics
import sys
import time

import torch
import torch.distributed as dist
from rails import cluster, ranks
from torch import Tensor, nn

import allrail.torch

COMPRESSIONS = ["none", "bf16", "int8"]
SEEDS = 3
STEPS = 600
STEPS_PER_POINT = 40
BATCH = 8
CONTEXT = 48
WIDTH = 128

# The seconds of training so far, and the loss on text that is held out.
Curve = list[tuple[float, float]]


class Transformer(nn.Module):
    """Predicts the next byte. It has 440,000 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.tokens(windows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).mT, windows[:, 1:])


def train(compression: str, seed: int) -> Curve:
    text = "".join(pydoc_data.topics.topics.values()).encode("ascii", "replace")
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out, training = windows[:256], windows[256:]
    torch.manual_seed(seed)
    model = nn.parallel.DistributedDataParallel(Transformer())
    if compression != "none":
        state = allrail.torch.CompressionState(model, compression)
        model.register_comm_hook(state, allrail.torch.compression_hook)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, STEPS, pct_start=0.1)
    curve: Curve = []
    seconds = 0.0
    for _ in range(STEPS // STEPS_PER_POINT):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(STEPS_PER_POINT):
            chosen = torch.randint(len(training), (dist.get_world_size(), BATCH))
            optimizer.zero_grad()
            model(training[chosen[dist.get_rank()]]).backward()
            optimizer.step()
            schedule.step()
        seconds += time.perf_counter() - start
        if dist.get_rank() == 0:
            with torch.no_grad():
                curve.append((seconds, model.module(held_out).item()))
    return curve


def draw(curves: dict[str, list[Curve]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for colour, (compression, runs) in enumerate(curves.items()):
        for seed, curve in enumerate(runs):
            label = None if seed else compression
            axes.plot(*zip(*curve, strict=True), f"C{colour}", linewidth=1, label=label)
    axes.set(xlabel="seconds of training", ylabel="held-out loss, nats per byte", xlim=0)
    axes.legend(title="compression")
    figure.savefig(path, dpi=100)


def main(picture: str) -> None:
    with cluster([200]), ranks([sys.executable, __file__], OMP_NUM_THREADS="1") as started:
        outputs = [process.communicate() for process in started]
        if any(process.returncode for process in started):
            sys.exit(f"the training failed: {outputs}")
    curves: dict[str, list[Curve]] = json.loads(outputs[0][0])
    draw(curves, picture)
    print("| compression | seconds | final loss, by seed |\n|---|---:|---|")
    losses = {name: [curve[-1][1] for curve in runs] for name, runs in curves.items()}
    for name, runs in curves.items():
        seconds = statistics.median(curve[-1][0] for curve in runs)
        print(f"| {name} | {seconds:.0f} | {', '.join(f'{loss:.4f}' for loss in losses[name])} |")
    plain = losses["none"]
    gaps = [
        abs(own - other) for each in losses.values() for own, other in zip(each, plain, strict=True)
    ]
    if max(gaps) > max(plain) - min(plain):
        sys.exit("compression changes the loss more than the seed does")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        dist.init_process_group("allrail")
        print(
            json.dumps(
                {name: [train(name, seed) for seed in range(SEEDS)] for name in COMPRESSIONS}
            )
        )
        dist.destroy_process_group()
