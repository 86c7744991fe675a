"""DDP, FSDP2, compression and elastic jobs on a device learn what they do on the CPU."""

import contextlib
import signal
import threading
import time

import pytest
import torch
from devices import DEVICE, IS_SIMULATED, module, needs_operators, new_stream, pieces_of
from members import Members, Training, check_outcomes, die, undisturbed, wait_until
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from workers import job, launch

from allrail.torch import CompressionState, ElasticDataParallel, ElasticSampler, compression_hook


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 65), nn.Tanh(), nn.Linear(65, 33), nn.Tanh(), nn.Linear(33, 1)
    )


def train(model, device, ranks):
    """Each step's batch is made of those of `ranks`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for step in range(5):
        seeds = [torch.Generator().manual_seed(10 * step + rank) for rank in ranks]
        inputs = torch.cat([torch.randn(4, 8, generator=seed) for seed in seeds]).to(device)
        optimizer.zero_grad()
        (model(inputs)[:, 0] - inputs.sum(1)).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("hook", [None, "fp16"])
def test_ddp(hook, on_side_stream):
    def body(rank):
        module.set_device(DEVICE)
        with pieces_of(2048), new_stream() if on_side_stream else contextlib.nullcontext():
            model = DistributedDataParallel(network().to(DEVICE), [DEVICE], bucket_cap_mb=0.001)
            if hook:
                model.register_comm_hook(None, default_hooks.fp16_compress_hook)
            learnt = train(model, DEVICE, [rank])
            close(learnt, train(network(), "cpu", [0, 1]), 1e-2 if hook else 1e-4)

    job(2, body)


@needs_operators
def test_fsdp2():
    def body(rank):
        module.set_device(DEVICE)
        model = network().to(DEVICE)
        mesh = init_device_mesh(DEVICE.type, (2,))
        for part in model[0], model[2], model:
            fully_shard(part, mesh=mesh)
        with pieces_of(2048):
            learnt = [shard.full_tensor() for shard in train(model, DEVICE, [rank])]
        close(learnt, train(network(), "cpu", [0, 1]))

    job(2, body)


def test_the_compression_hook_keeps_its_error_feedback(monkeypatch):
    # Ranks that offer only TCP count as hosts.
    monkeypatch.setenv("ALLRAIL_TRANSPORT", "tcp")

    def body(rank):
        module.set_device(DEVICE)
        gradient = torch.linspace(0.001, 1, 1000)[torch.arange(1000) * 37 % 1000]
        model = DistributedDataParallel(nn.Linear(1000, 1, bias=False).to(DEVICE), [DEVICE])
        model.register_comm_hook(CompressionState(model, "int8"), compression_hook)
        errors = []
        with pieces_of(1024):
            for _ in range(30):
                model.zero_grad()
                model((gradient * (1 + 2 * rank)).to(DEVICE)).sum().backward()
                errors.append(model.module.weight.grad.cpu()[0] - 2 * gradient)
        bound = 4 / 125 / 2
        assert bound / 20 < errors[0].abs().max() <= bound
        assert sum(errors[2:]).abs().max() <= 2 * bound

    job(2, body)


@pytest.mark.parametrize("options", [{}, {"accumulate": 4}], ids=str)
def test_an_elastic_job_outlives_a_kill_and_takes_members_on_any_device(tmp_path, options):
    devices = [DEVICE, DEVICE, "cpu", DEVICE]

    def body(job):
        number = len(members.processes) - 1
        training = Training(job, device=devices[number], **options)
        with pieces_of(256):
            for count, _ in enumerate(training.batches(3)):
                if number == 1 and count == 13:
                    die()
        torch.save(training.outcome(), tmp_path / f"outcome-{number}")

    with Members(tmp_path, body, min_size=3) as members:
        members.start(3)
        wait_until(lambda: members.processes[1].exitcode is not None)
        members.start()
        assert members.finish() == [0, -signal.SIGKILL, 0, 0]
    launch(1, lambda _: torch.save(undisturbed(3, **options), tmp_path / "expected"))
    # A GPU's optimizer need not round as the CPU's does.
    spread = 0 if IS_SIMULATED else 1e-9
    assert check_outcomes(tmp_path, torch.load(tmp_path / "expected"), spread) == 3


def test_an_elastic_model_on_two_devices_is_averaged_by_two_autograd_threads(tmp_path):
    def body(job):
        model = nn.ModuleList(nn.Linear(1, 1, bias=False).to(each) for each in (DEVICE, "cpu"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        data = TensorDataset(torch.arange(16.0)[:, None])
        loader = DataLoader(data, 2, sampler=ElasticSampler(job, data, 2, shuffle=False))
        trainer = ElasticDataParallel(job, model, optimizer, loader=loader)
        both = threading.Barrier(2)
        for layer in model:
            layer.weight.register_hook(lambda _: (both.wait(), None)[1])
        for _ in trainer.epochs(1):
            for index, (inputs,) in enumerate(loader):
                optimizer.zero_grad()
                losses = [layer(inputs.to(layer.weight.device)).mean() for layer in model]
                # The other member's first thread then waits in a call while its second arrives.
                time.sleep(0.3 * (index == 0 and trainer.step.rank == 1))
                torch.autograd.backward(losses)
                assert [layer.weight.grad.item() for layer in model] == [4 * index + 1.5] * 2
                optimizer.step()

    with Members(tmp_path, body, min_size=2, max_size=2) as members:
        members.start(2)
        assert members.finish() == [0, 0]


def test_elastic_steps_with_buffers_adam_a_scaler_and_compression(tmp_path):
    def body(job):
        module.set_device(DEVICE)
        number = len(members.processes) - 1
        model = network().to(DEVICE)
        model.register_buffer("steps", torch.zeros(100, device=DEVICE))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, amsgrad=True)
        scaler = torch.amp.GradScaler(DEVICE.type, growth_interval=3)
        trainer = ElasticDataParallel(job, model, optimizer, scaler, compression="int8")
        with pieces_of(256):
            for step in trainer.steps(12):
                if number == 0 and step.number == 5:
                    die()
                inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(step.rank))
                model.steps += 1 + step.rank
                scaler.scale((model(inputs.to(DEVICE)) - 1).square().mean()).backward()
                trainer.commit(step)
        assert optimizer.state[model[0].weight]["exp_avg"].device == DEVICE
        outcome = {"scale": scaler.get_scale(), **model.cpu().state_dict()}
        torch.save(outcome, tmp_path / f"outcome-{number}")

    with Members(tmp_path, body, min_size=2, transport="tcp") as members:
        members.start(2)
        wait_until(lambda: members.processes[0].exitcode is not None)
        members.start()
        assert members.finish() == [-signal.SIGKILL, 0, 0]
    outcome = torch.load(tmp_path / "outcome-1")
    assert check_outcomes(tmp_path, outcome) == 2
    assert (outcome["steps"] == 12).all() and outcome["scale"] == 2.0**20
    assert not torch.equal(outcome["0.weight"], network()[0].weight)
