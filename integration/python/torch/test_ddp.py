"""DistributedDataParallel's features, checked against gradients that one process works out."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from workers import RANKS, job, on_every_rank


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def batch(rank, step=0):
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(rank + 10 * step))


def backward(model, inputs):
    model(inputs).square().mean().backward()


def check_gradients(model, reference, batches, **tolerance):
    """`model` must have the sum of the gradients of `batches`, divided between the ranks."""
    for inputs in batches:
        backward(reference, inputs)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(
            ours.grad.to_dense(), theirs.grad.to_dense() / RANKS, **tolerance
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"bucket_cap_mb": 1e-4},
    ],
    ids=str,
)
@on_every_rank
def test_gradients_accumulate(options):
    model = DistributedDataParallel(network(), **options)
    rank = dist.get_rank()
    for step in (0, 2):
        with model.no_sync():
            backward(model, batch(rank, step))
        backward(model, batch(rank, step + 1))
    batches = [batch(source, step) for source in range(RANKS) for step in range(4)]
    check_gradients(model, network(), batches)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_model_trains_for_several_steps(compiler, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")

    def wide():
        """Fills two buckets, so that the compiler splits its graph between them."""
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 600))

    def body(rank):
        model = torch.compile(DistributedDataParallel(wide(), bucket_cap_mb=1), backend=compiler)
        for step in range(4):
            model.zero_grad()
            backward(model, batch(rank, step))
            check_gradients(model, wide(), [batch(source, step) for source in range(RANKS)])

    job(RANKS, body)


def doubled_and_halved(_, bucket):
    future = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True).get_future()
    return future.then(lambda done: done.value()[0] * 2).then(lambda done: done.value() / 2)


@pytest.mark.parametrize(
    ("hook", "tolerance"),
    [
        (dist.BuiltinCommHookType.ALLREDUCE, 1e-6),
        (dist.BuiltinCommHookType.FP16_COMPRESS, 1e-3),
        (doubled_and_halved, 1e-6),
        (default_hooks.allreduce_hook, 1e-6),
        (default_hooks.fp16_compress_hook, 1e-3),
    ],
)
@on_every_rank
def test_communication_hooks(hook, tolerance):
    model = DistributedDataParallel(network())
    if callable(hook):
        model.register_comm_hook(None, hook)
    else:
        model._register_builtin_comm_hook(hook)
    backward(model, batch(dist.get_rank()))
    check_gradients(model, network(), map(batch, range(RANKS)), atol=tolerance, rtol=0)


@on_every_rank
def test_powersgd_whose_callbacks_wait_for_collectives():
    torch.manual_seed(0)
    reference = nn.Linear(8, 64, bias=False)
    model = DistributedDataParallel(copy.deepcopy(reference))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    # Multiples of one input give a gradient of rank one, which the compression keeps whole.
    batches = [batch(0)[:1] * (rank + 1) for rank in range(RANKS)]
    for _ in range(4):
        model.zero_grad()
        backward(model, batches[dist.get_rank()])
    assert state.compression_stats()[0] > 1
    check_gradients(model, reference, batches, atol=1e-4, rtol=0)


@on_every_rank
def test_powersgd_with_several_buckets_keeps_the_replicas_equal():
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.05)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(60):
        optimizer.zero_grad()
        backward(model, torch.randn(5, 128))
        optimizer.step()
    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    first = own.clone()
    dist.broadcast(first, 0)
    assert own.isfinite().all() and torch.equal(own, first)


@on_every_rank
def test_sparse_gradients():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Embedding(10, 3, sparse=True), nn.Linear(3, 2))
    model = DistributedDataParallel(copy.deepcopy(reference))
    batches = [torch.arange(rank, 2 * rank + 2) for rank in range(RANKS)]
    backward(model, batches[dist.get_rank()])
    assert model.module[0].weight.grad.is_sparse
    check_gradients(model, reference, batches)


@pytest.mark.parametrize(
    "backend", ["allrail", pytest.param("cpu:allrail,cuda:gloo", marks=pytest.mark.since("2.14"))]
)
def test_join_can_divide_by_the_ranks_that_are_left(backend):
    def body(rank):
        model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
        with model.join(divide_by_initial_world_size=False):
            for _ in range(2 + 2 * rank):
                model.zero_grad()
                model(torch.tensor([3.0])).sum().backward()
                assert model.module.weight.grad == 3

    job(RANKS, body, backend=backend)


@on_every_rank
def test_ranks_with_fewer_batches_join():
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for step in range(dist.get_rank() + 1):
            optimizer.zero_grad()
            backward(model, batch(dist.get_rank(), step))
            optimizer.step()

    reference = network()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1 / RANKS)
    for step in range(RANKS):
        optimizer.zero_grad()
        for rank in range(step, RANKS):
            backward(reference, batch(rank, step))
        optimizer.step()
    torch.testing.assert_close(model.module.state_dict(), reference.state_dict())
