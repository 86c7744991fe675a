"""`ElasticDataParallel`: for a loop over a data loader, or for a loop over the job's steps."""

import array
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import OptState
from torch.utils.data import DataLoader

from allrail import Elastic, InvalidError, RegroupedError, Step, _native
from allrail.torch._elastic.loop import Loop
from allrail.torch._elastic.replica import Replica, Stateful
from allrail.torch._feedback import is_finite


class ElasticDataParallel(nn.Module):
    """Keeps a model and its optimizer the same on all members of an elastic job.

    A new member also gets the state of the `others`, such as a scheduler or a `GradScaler`.

    With a `loader`, whose sampler is an `ElasticSampler`, use this like `DistributedDataParallel`,
    and take the epochs from `epochs`. Without one, use `steps` and `commit`.

    With a `compression`, "bf16" or "int8", gradients are compressed between hosts, with error
    feedback. All members must give the same.
    """

    def __init__(
        self,
        job: Elastic,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *others: Stateful,
        loader: DataLoader[Any] | None = None,
        compression: str | None = None,
    ) -> None:
        super().__init__()
        self.module = model
        self._job = job
        self._optimizer = optimizer
        self._replica = Replica(model, optimizer, others, _native.compression_name(compression))
        scalers = [other for other in others if isinstance(other, torch.amp.GradScaler)]
        self._scaler = next((scaler for scaler in scalers if scaler.is_enabled()), None)
        self._loop = None if loader is None else Loop(job, self._replica, loader)
        # Whether `average` has succeeded in this step. None until it is called.
        self._is_averaged: bool | None = None

    def forward(self, *arguments: Any, **named: Any) -> Any:
        output = self.module(*arguments, **named)
        if not torch.compiler.is_compiling() and self._loop is not None:
            self._loop.hooks.watch(output)
        return output

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the numbers of the epochs that are left of `count`, and then finishes the job.

        In each, the loader yields this member's share of the batches that are left. A member that
        leaves the job before its end exits with `SystemExit(0)`.
        """
        return self._require_loop().epochs(count)

    @property
    def step(self) -> Step | None:
        """The latest step of `epochs`, with this member's `rank` and the job's `size`."""
        return self._loop.step if self._loop else None

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate gradients, as in DDP."""
        hooks = self._require_loop().hooks
        before = hooks.may_sync
        hooks.may_sync = False
        try:
            yield
        finally:
            hooks.may_sync = before

    def _require_loop(self) -> Loop:
        if self._loop is None:
            raise InvalidError("this needs a data loader: pass loader= to ElasticDataParallel")
        return self._loop

    def steps(self, count: int | None = None) -> Iterator[Step]:
        """`Elastic.steps`. Run the backward pass in each, and then call `commit`."""
        if self._loop is not None:
            raise InvalidError("with a data loader, take epochs() in place of steps()")
        for step in self._job.steps(count, self._replica.share):
            self.module.zero_grad()
            self._optimizer.zero_grad()
            self._is_averaged = None
            restore = self._replica.snapshot([self._scaler] if self._scaler else [])
            yield step
            if self._scaler and step.committed and self._scaler._per_optimizer_states:
                # The program has not updated the scale itself.
                self._scaler.update()
            if not step.committed:
                restore()
                if self._scaler:
                    self._scaler._per_optimizer_states.clear()

    def average(self, step: Step, weight: float = 1.0) -> None:
        """Averages the gradients now, so that the program can clip them before `commit`.

        `weight` is this member's share, such as its number of samples.
        """
        if step.committed is not None:
            raise InvalidError("this step has been voted on already")
        total = array.array("d", [weight])
        self._is_averaged = False
        with contextlib.suppress(RegroupedError):
            step.all_reduce(total)
            reducer = self._replica.reducer()
            reducer.begin(step, weight and weight / total[0])
            self._is_averaged = reducer.finish()

    def commit(self, step: Step, weight: float = 1.0) -> bool:
        """Calls `average` unless the program has, and steps the optimizer on all members or none.

        As in DDP, all members take rank 0's buffers. If a gradient has overflowed on any member,
        all skip the optimizer's step. This takes the place of a `GradScaler`'s `step`. Returns
        whether the step is committed.
        """
        if self._is_averaged is None or step.committed is not None:
            self.average(step, weight)
        step.commit(bool(self._is_averaged) and self._replica.broadcast_buffers(step))
        are_finite = self._check_gradients()
        if step.committed and are_finite:
            self._optimizer.step()
        elif step.committed and not self._scaler:
            warnings.warn(f"step {step.number} is skipped: a gradient is not finite", stacklevel=2)
        return bool(step.committed)

    def _check_gradients(self) -> bool:
        """Whether all gradients are finite. Any scaler unscales them and is told the answer."""
        state = self._scaler._per_optimizer_states[id(self._optimizer)] if self._scaler else {}
        if self._scaler and state["stage"] is OptState.READY:
            # A member with no samples may not have made its scale yet.
            self._scaler.scale(
                torch.zeros((), device=next(iter(self._replica.parameters())).device)
            )
            self._scaler.unscale_(self._optimizer)
        gradients = [p.grad for p in self._replica.parameters() if p.grad is not None]
        are_finite = all(map(is_finite, gradients))
        # Replace the scaler's own finding, which may be from before the gradients were averaged.
        state["found_inf_per_device"] = {torch.device("cpu"): torch.tensor(float(not are_finite))}
        return are_finite
