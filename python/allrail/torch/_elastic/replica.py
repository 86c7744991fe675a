"""One member's copy of all that an elastic job keeps the same."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from allrail import Handover, MismatchError, RegroupedError, Step
from allrail.torch._buffers import assign, copy_back_blocks, flat_copy
from allrail.torch._elastic.queues import Queues
from allrail.torch._elastic.reducer import Reducer
from allrail.torch._elastic.state import check_states, share_states, share_tensor
from allrail.torch._staging.devices import current_streams
from allrail.torch._work import Fixup


class Stateful(Protocol):
    """Such as a learning-rate scheduler."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Extras:
    """What a model's modules keep through `get_extra_state`."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {
            _plain_name(name): module
            for name, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in self._modules.items()}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        for name, extra in state.items():
            self._modules[name].set_extra_state(extra)


class Layout:
    """Which parameters are frozen, and the buffers' shapes. Training may change either."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {
            "requires_grad": [parameter.requires_grad for parameter in self._model.parameters()],
            "shapes": {_plain_name(name): b.shape for name, b in self._model.named_buffers()},
        }

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        for parameter, learns in zip(self._model.parameters(), state["requires_grad"], strict=True):
            parameter.requires_grad_(learns)
        for name, buffer in self._model.named_buffers():
            if (shape := state["shapes"].get(_plain_name(name), buffer.shape)) != buffer.shape:
                buffer.resize_(shape)


class Replica:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        others: Iterable[Stateful],
        compression: str,
    ) -> None:
        self.model = model
        self._compression = compression
        # Everything with a `state_dict`, by its name in a checkpoint.
        self.parts: dict[str, Stateful] = {"optimizer": optimizer, "extra_state": Extras(model)}
        self.parts["layout"] = Layout(model)
        self.parts |= {f"other-{index}": other for index, other in enumerate(others)}
        self.optimizers = [
            part for part in self.parts.values() if isinstance(part, torch.optim.Optimizer)
        ]
        check_states(self._states())
        self._reducer: Reducer | None = None
        self.queues = Queues(self._uses_accelerator)

    def _uses_accelerator(self) -> bool:
        return not all(tensor.is_cpu for tensor in [*self.parameters(), *self.model.buffers()])

    def parameters(self) -> dict[Tensor, str]:
        """The model's, and those that only an optimizer has, with their names."""
        named: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        for group in self.groups():
            for parameter in group["params"]:
                if parameter not in named:
                    named[parameter] = f"parameter/{len(named)}"
        return named

    def changing_parts(self) -> list[Stateful]:
        """The parts that a failed step may have changed. Optimizers wait for its commit."""
        fixed = Layout | torch.optim.Optimizer
        return [part for part in self.parts.values() if not isinstance(part, fixed)]

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def reducer(self) -> Reducer:
        """The reducer for the parameters that learn now. A program may freeze or add some."""
        learning = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if self._reducer is None or not self._reducer.is_for(learning):
            self._reducer = Reducer(learning, self.queues, self._compression)
        return self._reducer

    def broadcast_buffers(self, step: Step) -> bool:
        """Gives all members rank 0's buffers, as DDP does. Fails if the members have changed."""
        by_type = defaultdict(list)
        for buffer in self.model.buffers():
            by_type[buffer.dtype].append(buffer)
        for buffers in by_type.values():
            flat = flat_copy(buffers, buffers[0])
            fixups: list[Fixup] = []
            if step.rank:
                copy_back_blocks(flat, buffers, fixups)
            try:
                queue = self.queues.of(step, current_streams(buffers), is_queued=False)
                queue.broadcast(flat, 0).wait()
            except RegroupedError:
                return False
            for fixup in fixups:
                fixup()
        return True

    def snapshot(self, parts: Iterable[Stateful]) -> Callable[[], None]:
        """Returns a function that restores `parts`, and the buffers, as BatchNorm changes those."""
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        states = [(part, copy.deepcopy(part.state_dict())) for part in parts]

        def restore() -> None:
            for name, values in buffers.items():
                buffer = self.model.get_buffer(name)
                if buffer.shape != values.shape:
                    buffer.resize_(values.shape)
                assign(buffer, values)
            for part, state in states:
                part.load_state_dict(copy.deepcopy(state))

        return restore

    def share(self, handover: Handover) -> None:
        # A job may resume with another compression. But a new member's must not end the others.
        if not handover._is_for_checkpoint:
            own = self._compression
            if (job := handover.share_bytes("allrail/compression", own.encode()).decode()) != own:
                raise MismatchError(f"the job's compression is {job}, but this member's is {own}")
        for parameter, name in self.parameters().items():
            share_tensor(handover, _plain_name(name), parameter)
        if (states := share_states(handover, self._states())) is not None:
            self._load(states)
        # Last, since the states have their shapes.
        for name, buffer in self.model.named_buffers():
            share_tensor(handover, _plain_name(name), buffer)

    def _load(self, states: dict[str, Any]) -> None:
        if states.keys() != self.parts.keys():
            raise MismatchError(
                f"the job's state has {list(states)}, but this member's has {list(self.parts)}:"
                " give ElasticDataParallel the same objects on all members"
            )
        for name, part in self.parts.items():
            part.load_state_dict(states[name])
            if isinstance(part, torch.optim.Optimizer):
                _undo_casts(part, states[name])

    def _states(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()}


def _undo_casts(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Loading casts an optimizer's tensors to their parameter's type, unlike on the senders."""
    for group, saved_group in zip(
        optimizer.param_groups, saved.get("param_groups", ()), strict=False
    ):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            own = optimizer.state.get(parameter, {})
            for key, value in saved["state"].get(index, {}).items():
                if isinstance(value, Tensor) and isinstance(own.get(key), Tensor):
                    own[key] = value.to(own[key].device)


def _plain_name(name: str) -> str:
    """A name that is the same with and without `torch.compile`."""
    return name.replace("_orig_mod.", "")
