"""Times training and generation on allrail, on Gloo, and with no communication at all."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from race import table
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_rounds import RANKS, Times, communicates, measure, parse_rounds, take_turns

LAYERS = 6
WIDTH = 2048
BATCH = 16
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three primary colours are"
TOKENS = 8


def layers() -> nn.Sequential:
    torch.manual_seed(dist.get_rank())
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))
    )


def training_step(model: nn.Module) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs, targets = torch.randn(2, BATCH, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        nn.MSELoss()(model(inputs), targets).backward()
        optimizer.step()

    return step


def check_same_on_all_ranks(tensor: torch.Tensor, what: str) -> None:
    first = tensor.detach().clone()
    dist.broadcast(first, src=0)
    if not torch.equal(first, tensor):
        raise RuntimeError(f"the ranks' {what} differ on {dist.get_backend()}")


def ddp_step() -> float:
    model = DistributedDataParallel(layers())
    if not communicates():
        # DDP cannot use the futures of the `fake` backend, which have no value.
        model.register_comm_hook(None, noop_hook)
    seconds = measure(training_step(model))
    for parameter in model.parameters():
        check_same_on_all_ranks(parameter, "weights")
    return seconds


def fsdp_step() -> float:
    mesh = init_device_mesh("cpu", (RANKS,))
    model = layers()
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    seconds = measure(training_step(model))
    check_same_on_all_ranks(model(torch.ones(1, WIDTH)), "outputs")
    return seconds


def generated_token() -> float:
    """The feed-forward layers and the head are split. Three key heads cannot be split in two."""
    mesh = init_device_mesh("cpu", (RANKS,))
    prompt = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(PROMPT, return_tensors="pt")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=torch.float32
    )
    generate = functools.partial(
        model.generate, **prompt, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS
    )
    expected = generate()
    # The head shares its weights with the embedding, which stays whole.
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    plan = {
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan, src_data_rank=None)
    if not torch.equal(generate(), expected) and communicates():
        raise RuntimeError(f"the split model writes other text on {dist.get_backend()}")
    return measure(generate) / TOKENS


def workloads() -> Times:
    return {"DDP step": ddp_step(), "FSDP2 step": fsdp_step(), "generated token": generated_token()}


def main() -> None:
    rounds = parse_rounds(__doc__, 5)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ours, gloo, limit = take_turns(workloads, ["allrail", "gloo", "fake"], rounds).values()
    rows: list[list[object]] = []
    for name in ours:
        times = [backend[name] * 1e3 for backend in (ours, gloo, limit)]
        rows.append([name, *times, gloo[name] / ours[name], ours[name] / limit[name]])
    columns = ["allrail, ms", "Gloo, ms", "no communication, ms"]
    table("workload", [*columns, "Gloo ÷ allrail", "allrail ÷ no communication"], rows)


if __name__ == "__main__":
    main()
