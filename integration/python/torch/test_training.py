"""The examples under torchrun, DTensor and distributed checkpoints."""

import itertools
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from workers import TORCHRUN, finish, job, start

EXAMPLES = Path(__file__).parents[3] / "examples"


def losses_in(output):
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", output, re.MULTILINE)]


# Three ranks do not divide the layers, so FSDP2 has to pad its shards.
# Before PyTorch 2.9, Gloo sums where FSDP2 asks for the mean.
@pytest.mark.parametrize(
    ("example", "ranks"),
    [("ddp.py", 2), pytest.param("fsdp2.py", 3, marks=pytest.mark.since("2.9"))],
)
def test_an_example_learns_as_it_does_on_gloo(example, ranks, capfd):
    options = ("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}")
    ours = losses_in(finish(start(*TORCHRUN, *options, EXAMPLES / example)))
    assert len(ours) == 20 and ours[-1] < ours[0] / 2

    job(ranks, lambda _: runpy.run_path(EXAMPLES / example)["train"](20), backend="gloo")
    assert ours == pytest.approx(losses_in(capfd.readouterr().out), abs=1e-5)


def test_dtensor_redistributes_between_all_placements():
    job(4, redistribute)


def test_a_checkpoint_of_three_ranks_loads_on_two(tmp_path):
    job(3, lambda _: save(tmp_path))
    assert len(list(tmp_path.glob("*.distcp"))) == 3
    job(2, lambda _: load(tmp_path))


def redistribute(rank):
    ranks = dist.get_world_size()
    line = init_device_mesh("cpu", (ranks,))
    square = init_device_mesh("cpu", (2, 2))
    placements = [Replicate(), Shard(0), Shard(1)]

    def check(tensor, mesh, layout, whole):
        # With no source rank, each rank cuts out its own part without communicating.
        expected = distribute_tensor(whole, mesh, layout, src_data_rank=None).to_local()
        assert torch.equal(tensor.redistribute(mesh, layout).to_local(), expected), (tensor, layout)

    # The second shape gives uneven shards, and an empty one.
    for rows, columns in [(8, 12), (5, 7)]:
        whole = torch.arange(rows * columns, dtype=torch.float32).reshape(rows, columns)
        for mesh in (line, square):
            layouts = list(itertools.product(placements, repeat=mesh.ndim))
            for source in layouts:
                # Only rank 0 has the values, so the others must receive them.
                tensor = distribute_tensor(whole * (rank == 0), mesh, source)
                for target in layouts:
                    check(tensor, mesh, target, whole)

        factors = {"sum": ranks * (ranks + 1) / 2, "avg": (ranks + 1) / 2, "max": ranks, "min": 1}
        for (op, factor), target in itertools.product(factors.items(), placements):
            partial = DTensor.from_local(whole * (rank + 1), line, [Partial(op)])
            check(partial, line, [target], whole * factor)


def trained(seed, sharded):
    """A model and its optimizer after one step, which is the same for any number of ranks."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 5))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    model(torch.linspace(-1, 1, 28).reshape(4, 7)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def save(directory):
    weights, momenta = get_state_dict(*trained(seed=1, sharded=True))
    checkpoint.save({"weights": weights, "momenta": momenta}, checkpoint_id=directory)


def load(directory):
    model, optimizer = trained(seed=2, sharded=True)
    weights, momenta = get_state_dict(model, optimizer)
    checkpoint.load({"weights": weights, "momenta": momenta}, checkpoint_id=directory)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=momenta)

    # One more step brings the optimizer's state into the weights.
    reference, reference_optimizer = trained(seed=1, sharded=False)
    step(model, optimizer)
    step(reference, reference_optimizer)
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), expected)
