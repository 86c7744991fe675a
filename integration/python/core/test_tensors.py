"""PyTorch's tensors as buffers, with the types that NumPy lacks."""

import pytest
import torch

import allrail


def test_bfloat16_is_summed(each):
    @each
    def _(world):
        world.all_reduce(values := torch.tensor([1.5, -world.rank], dtype=torch.bfloat16))
        assert values.tolist() == [4.5, -3]
        copy = torch.from_dlpack(world.broadcast_array(values if world.rank == 0 else None))
        assert (copy.dtype, copy.tolist()) == (torch.bfloat16, [4.5, -3])


def test_fp8_is_moved(each):
    @each
    def _(world):
        out = torch.zeros(3).to(torch.float8_e4m3fn)
        world.all_gather(torch.tensor([world.rank / 2]).to(out.dtype), out)
        assert out.float().tolist() == [0, 0.5, 1]


def test_a_tensor_that_needs_gradients_is_refused_with_advice(worlds):
    with pytest.raises(allrail.InvalidError, match="detach"):
        worlds[0].all_reduce(torch.ones(2, requires_grad=True))


def test_a_view_into_storage_that_was_freed_is_refused(worlds):
    view = torch.ones(64)[1:]
    view.untyped_storage().resize_(0)
    with pytest.raises(allrail.InvalidError, match="no storage"):
        worlds[0].all_reduce(view)


def test_a_queued_call_keeps_the_storage_that_its_tensor_had(worlds):
    tensor = torch.ones(1 << 24)
    received = torch.zeros(1 << 24)
    send = worlds[0].queue.send(tensor, 1)
    tensor.data = torch.zeros(1 << 24)
    worlds[1].receive(received, 0)
    send.wait()
    assert received.min() == 1
