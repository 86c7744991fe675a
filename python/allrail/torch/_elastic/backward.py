"""Averages the gradients during the program's own backward passes."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from allrail import InvalidError, Step
from allrail.torch._elastic.reducer import Reducer


class BackwardHooks:
    """Runs a round of the reducer in each backward pass that is outside `no_sync`."""

    def __init__(self, reducer: Reducer, progress: Callable[[], list[float]]) -> None:
        """`reducer` has no parameters, and serves until `use` gives another."""
        self._progress = progress
        self._reducer = reducer
        self._hooks: list[RemovableHandle] = []
        self._rescaling_hooks: list[RemovableHandle] = []
        # Autograd has a thread for each device.
        self._adding = threading.Lock()
        self._weight = 0.0
        self._is_end_queued = False
        # Whether a batch has been given out since the gradients were last averaged.
        self._is_local = False
        self._has_failed = False
        # The step whose batch the program has, if any.
        self._step: Step | None = None
        self.may_sync = True
        # Whether any backward pass has reached a parameter since this was cleared.
        self.has_run = False

    def begin_step(self) -> None:
        self._is_local = False
        self._has_failed = False

    def use(self, reducer: Reducer) -> None:
        """Follows a change of the parameters that learn, whose gradients are then still local."""
        if reducer is not self._reducer:
            self._is_local = True
            _remove(self._hooks)
            self._reducer = reducer
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(self._on_gradient)  # type: ignore[no-untyped-call]
                for parameter in reducer.parameters
            ]

    def begin_batch(self, step: Step, weight: float) -> None:
        """`weight` is this member's fraction of the batch."""
        self._step = step
        if not self._is_local:
            self._weight = weight
        elif weight != self._weight:
            # An epoch's last batch is divided differently from those that it is added to.
            factor = weight / self._weight
            self._rescaling_hooks = [
                parameter.register_hook(lambda gradient: gradient * factor)  # type: ignore[no-untyped-call]
                for parameter in self._reducer.parameters
            ]
        self._is_local = True

    def end_batch(self) -> None:
        self._step = None
        _remove(self._rescaling_hooks)

    def watch(self, output: Any) -> None:
        """Finds the outermost backward pass. Reentrant checkpointing runs others inside it."""
        if self._step is not None and self.may_sync:
            for leaf in tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(self._queue_end)  # type: ignore[no-untyped-call]

    def finish(self, step: Step) -> bool:
        """Averages what no backward pass has. Returns whether the step's rounds succeeded."""
        if self._is_local and not self._has_failed:
            self._reducer.begin(step, self._weight)
            self._end_round()
        return not self._has_failed

    def _on_gradient(self, parameter: Tensor) -> None:
        self.has_run = True
        if (step := self._step) is None or not self.may_sync or self._has_failed:
            return
        if step.committed:
            raise InvalidError(
                "a backward pass has followed an optimizer's step in the same batch:"
                " step all optimizers after the last backward pass"
            )
        with self._adding:
            if self._reducer.step is None:
                self._reducer.begin(step, self._weight)
                self._queue_end()
            self._reducer.add(parameter)

    def _queue_end(self, _: object = None) -> None:
        if not self._is_end_queued:
            self._is_end_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_round)

    def _end_round(self) -> None:
        self._is_end_queued = False
        if self._reducer.step is not None:
            self._is_local = False
            self._has_failed = not self._reducer.finish(self._progress())


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
