"""Data-parallel training in an elastic job."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState

from allrail import Elastic, Handover, InvalidError, RegroupedError, Step
from allrail.torch._buffers import assign, blocks, capsule, flat_copy, readable


class Stateful(Protocol):
    """Such as a learning-rate scheduler."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class _Extras:
    """What a model's modules keep through `get_extra_state`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {
            name: module.get_extra_state()
            for name, module in self._model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        for name, extra in state.items():
            self._model.get_submodule(name).set_extra_state(extra)


class ElasticDataParallel:
    """Keeps a model and its optimizer the same on all members of an elastic job.

    A newcomer also gets the state of the `others`, which change only after a committed step. If
    one of them is a `GradScaler`, `commit` takes the place of its `step`.
    """

    def __init__(
        self, job: Elastic, model: nn.Module, optimizer: torch.optim.Optimizer, *others: Stateful
    ) -> None:
        self._job = job
        self._model = model
        self._optimizer = optimizer
        self._stateful: list[Stateful] = [optimizer, _Extras(model), *others]
        scalers = [other for other in others if isinstance(other, torch.amp.GradScaler)]
        self._scaler = next((scaler for scaler in scalers if scaler.is_enabled()), None)

    def _parameters(self) -> list[tuple[str, Tensor]]:
        """The model's, and those that only the optimizer has."""
        named: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                named.setdefault(parameter, f"parameter {len(named)}")
        return [(name, parameter) for parameter, name in named.items()]

    def steps(self, count: int | None = None) -> Iterator[Step]:
        """`Elastic.steps`. Run the backward pass in each, and then call `commit`."""
        for step in self._job.steps(count, self._share):
            # A forward pass may change the buffers, as batch normalisation does.
            buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
            self._model.zero_grad()
            self._optimizer.zero_grad()
            scale = self._scaler.state_dict() if self._scaler else {}
            yield step
            if self._scaler:
                _end_scaled_step(self._scaler, None if step.committed else scale)
            if not step.committed:
                for buffer, before in buffers:
                    assign(buffer, before)

    def commit(self, step: Step, weight: float = 1.0) -> bool:
        """Averages the gradients, and steps the optimizer on all members or on none.

        `weight` is this member's share, such as its number of samples. As in DDP, all members take
        rank 0's buffers. If a gradient has overflowed on any member, all skip the optimizer's step.
        Returns whether the step is committed.
        """
        if step.committed is not None:
            raise InvalidError("this step has been voted on already")
        try:
            self._average(step, weight)
            for buffers in _by_type(self._model.buffers()):
                flat = flat_copy(buffers, buffers[0])
                step.broadcast(capsule(flat), 0)
                for buffer, values in zip(buffers, blocks(flat, buffers), strict=True):
                    assign(buffer, values)
        except RegroupedError:
            step.commit(False)
        else:
            step.commit()
        is_finite = self._check_gradients()
        if step.committed and is_finite:
            self._optimizer.step()
        elif step.committed and not self._scaler:
            warnings.warn(f"step {step.number} is skipped: a gradient is not finite", stacklevel=2)
        return bool(step.committed)

    def _check_gradients(self) -> bool:
        """Whether all gradients are finite. Any scaler unscales them and is told the answer."""
        state = self._scaler._per_optimizer_states[id(self._optimizer)] if self._scaler else {}
        if self._scaler and state["stage"] is OptState.READY:
            # A member with no samples may not have made its scale yet.
            self._scaler.scale(torch.zeros(()))
            self._scaler.unscale_(self._optimizer)
        gradients = [p.grad for _, p in self._parameters() if p.grad is not None]
        is_finite = all(_is_finite(gradient) for gradient in gradients)
        # Replace the scaler's own finding, which may be from before the gradients were averaged.
        state["found_inf_per_device"] = {torch.device("cpu"): torch.tensor(float(not is_finite))}
        return is_finite

    def _average(self, step: Step, weight: float) -> None:
        learning = [parameter for _, parameter in self._parameters() if parameter.requires_grad]
        used = [parameter.grad is not None for parameter in learning]
        counts = torch.tensor([*used, weight], dtype=torch.float64)
        step.all_reduce(capsule(counts))
        *users, total = counts.tolist()
        # A parameter that no member has used gets no gradient, so that the optimizer skips it.
        for parameters in _by_type(p for p, n in zip(learning, users, strict=True) if n):
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            flat = flat_copy([gradient.to_dense() for gradient in gradients], gradients[0])
            # The mean over no samples is NaN.
            flat = flat.mul_(weight / total) if weight else flat.zero_()
            step.all_reduce(capsule(flat))
            for parameter, gradient in zip(parameters, blocks(flat, parameters), strict=True):
                parameter.grad = gradient

    def _share(self, handover: Handover) -> None:
        named = [*self._parameters(), *self._model.named_buffers()]
        for name, tensor in named:
            plain = readable(tensor.detach())
            handover.share(name[-200:], capsule(plain))
            if handover.is_receiver:
                assign(tensor, plain)
        # An optimizer makes its tensors in its first step, so a newcomer has none to overwrite.
        saved = io.BytesIO()
        if not handover.is_receiver:
            torch.save([part.state_dict() for part in self._stateful], saved)
        data = handover.share_bytes("the optimizer", saved.getvalue())
        if handover.is_receiver:
            states = torch.load(io.BytesIO(data), weights_only=True)
            for part, state in zip(self._stateful, states, strict=True):
                part.load_state_dict(state)


def _is_finite(gradient: Tensor) -> bool:
    values = gradient.to_dense()
    # A sum is far quicker, and finite only if all its terms are.
    return bool(values.sum().isfinite() or values.isfinite().all())


def _end_scaled_step(scaler: torch.amp.GradScaler, earlier: dict[str, Any] | None) -> None:
    """Restores the `earlier` state if given. Else updates the scale, unless the program has."""
    if earlier is not None:
        scaler._per_optimizer_states.clear()
        scaler.load_state_dict(earlier)
    elif scaler._per_optimizer_states:
        scaler.update()


def _by_type(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype].append(tensor)
    return list(groups.values())
