"""Compressed gradients, under DDP and in elastic jobs. Ranks on TCP count as hosts."""

import copy
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from members import Members, die, wait_until
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from workers import RANKS, job

import allrail
from allrail.torch import CompressionState, ElasticDataParallel, compression_hook

STEPS = 50
# One step alone loses the thousandths: int8 beside the large values, and bf16 on top of the ones.
GRADIENT = torch.where(torch.arange(1000) % 64 == 0, 2.0, 1e-3) + torch.arange(1000) // 500


@pytest.fixture(autouse=True)
def _tcp(monkeypatch):
    monkeypatch.setenv("ALLRAIL_TRANSPORT", "tcp")


class Given(nn.Module):
    """Its input is its gradient."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(1000, dtype=dtype) for _ in range(2))

    def forward(self, gradient, used=2):
        return sum((part * gradient).sum() for part in list(self.parts)[:used])


def compressed(module, compression="int8", group=None, **options):
    model = DistributedDataParallel(module, process_group=group, **options)
    model.register_comm_hook(CompressionState(model, compression), compression_hook)
    return model


def average(model, gradient):
    model.zero_grad()
    model(gradient).backward()
    return torch.stack([part.grad for part in model.module.parts])


def check_identical(tensor):
    others = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(others, tensor)
    assert all(torch.equal(other, tensor) for other in others)


@pytest.mark.parametrize(
    ("compression", "options"),
    [("bf16", {}), (" INT8", {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-3})],
    ids=str,
)
def test_what_one_step_rounds_away_arrives_in_later_ones(compression, options):
    def body(rank):
        model = compressed(Given(), compression, **options)
        steps = torch.stack([average(model, GRADIENT * rank) for _ in range(STEPS)])
        check_identical(steps)
        assert 5e-4 < (steps - GRADIENT).abs().max() <= 2 * 3 / 125
        # The first step's residual is dropped if DDP rebuilds its buckets.
        assert (steps[1:].sum(0) - (STEPS - 1) * GRADIENT).abs().max() <= 3 / 125

    job(RANKS, body)


def test_a_parameter_keeps_its_feedback_through_steps_that_do_not_use_it():
    def body(rank):
        model = compressed(Given(), find_unused_parameters=True)
        total = 0
        for _ in range(STEPS):
            total += average(model, GRADIENT)[1]
            model.zero_grad()
            model(GRADIENT, used=1).backward()
        assert (total - STEPS * GRADIENT).abs().max() <= 3 / 125

    job(RANKS, body)


def test_an_overflow_reaches_every_rank_and_leaves_nothing_behind():
    def body(rank):
        model = compressed(Given(), bucket_cap_mb=1e-3)
        for special in torch.inf, torch.nan, -torch.inf:
            gradient = GRADIENT * 1e30
            gradient[5] = special if rank == 1 else 0
            result = average(model, gradient)
            assert (~result.isfinite()).nonzero().tolist() == [[0, 5], [1, 5]]
            assert (average(model, GRADIENT) - GRADIENT).abs().max() <= 3 / 125

    job(RANKS, body)


def test_other_types_sparse_gradients_sub_groups_and_copies():
    def body(rank):
        for dtype in torch.bfloat16, torch.float16, torch.float64:
            result = average(compressed(Given(dtype)), (GRADIENT * rank).to(dtype))
            assert (result - GRADIENT).abs().max() <= 3 / 125 + 3 / 128
        embedding = compressed(nn.Embedding(RANKS, 1, sparse=True))
        embedding(torch.tensor([rank])).sum().backward()
        assert torch.equal(embedding.module.weight.grad.to_dense(), torch.full((RANKS, 1), 1 / 3))
        pair = dist.new_group([0, 2])
        if rank != 1:
            assert average(compressed(Given(), group=pair), torch.tensor(rank * 3.0)).unique() == 3
        twin = copy.deepcopy(compressed(Given(), group=dist.group.WORLD))
        assert average(twin, torch.tensor(float(rank))).unique() == 1

    job(RANKS, body)


def test_mistakes_are_named():
    def body(rank):
        for make, reason in [
            (lambda: compressed(Given(), "fp16"), "expected one of none, bf16, int8"),
            (lambda: compressed(Given(), None), "for none, use no hook"),
            (lambda: CompressionState(Given(), "int8"), "after DistributedDataParallel"),
            (lambda: compressed(Given(), group=dist.new_group(backend="gloo")), "is allrail"),
        ]:
            with pytest.raises(allrail.InvalidError, match=reason):
                make()
        model = DistributedDataParallel(Given()) if rank == 1 else compressed(Given())
        with pytest.raises(Exception, match="ranks 0 and 2 asked for mean with int8 compression"):
            average(model, GRADIENT)

    job(RANKS, body)


def test_a_new_member_with_another_compression_is_refused_and_the_job_goes_on(tmp_path):
    def body(job):
        is_new = (tmp_path / "begun").exists()
        model = Given()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        trainer = ElasticDataParallel(job, model, optimizer, compression=None if is_new else "int8")
        if is_new:
            with pytest.raises(allrail.MismatchError, match="is int8, but this member's is none"):
                next(trainer.steps())
            return
        for step in trainer.steps():
            (tmp_path / "begun").touch()
            model(GRADIENT).backward()
            if (tmp_path / "refused").exists():
                job.stop_after(0)
            trainer.commit(step)
        assert job.has_finished

    with Members(tmp_path, body, min_size=2) as members:
        members.start(2)
        wait_until((tmp_path / "begun").exists)
        members.start()
        wait_until(lambda: members.processes[2].exitcode is not None)
        (tmp_path / "refused").touch()
        assert members.finish() == [0, 0, 0]


def test_arrays_are_compressed_only_through_a_handle_that_asks(tmp_path):
    def body(job):
        for step in job.steps(1):
            group = step.with_compression("int8")
            values = GRADIENT.numpy().copy()
            block = np.empty(500, np.float32)
            group.with_compression(None).reduce_scatter(values, block, "mean")
            assert np.array_equal(block, GRADIENT.chunk(2)[step.rank])
            group.all_reduce(values, "mean")
            assert values[:2].tolist() == [2, 0]
            step.commit()

    with Members(tmp_path, body, min_size=2) as members:
        members.start(2)
        assert members.finish() == [0, 0]


def test_an_elastic_job_keeps_error_feedback_through_a_death_and_an_overflow(tmp_path):
    def body(job):
        model = Given()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        scaler = torch.amp.GradScaler("cpu", init_scale=1, backoff_factor=1 - 1e-9)
        trainer = ElasticDataParallel(job, model, optimizer, scaler, compression="int8")
        for step in trainer.steps(STEPS + 1):
            gradient = GRADIENT.clone()
            if (step.number, step.rank) == (30, 1):
                gradient *= 1e30
                gradient[0] = torch.inf
            scaler.scale(model(gradient)).backward()
            if (step.number, step.rank) == (10, 0) and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                die()
            trainer.commit(step)
        torch.save(model.parts[0].data, tmp_path / f"outcome-{os.getpid()}")

    with Members(tmp_path, body, min_size=3) as members:
        members.start(3)
        wait_until((tmp_path / "killed").exists)
        members.start()
        assert sorted(members.finish()) == [-9, 0, 0, 0]
    first, *others = (torch.load(path) for path in tmp_path.glob("outcome-*"))
    assert len(others) == 2 and all(torch.equal(other, first) for other in others)
    # Without feedback the small values would be 0.05 off. The death and the overflow each drop it.
    assert 1e-4 < (first + STEPS * GRADIENT).abs().max() < 0.04
