"""Takes an elastic job's steps behind an ordinary loop over a data loader.

A step begins when the loop asks for a batch, and is committed when it steps the optimizer. After
a failure the loop's body runs on, but the optimizer gets no gradients. Whatever else the body has
changed in the job's state is then restored, and the loader yields the step's batches again.
"""

import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from allrail import Elastic, InvalidError, Step
from allrail.torch._elastic.backward import BackwardHooks
from allrail.torch._elastic.loader import take_over
from allrail.torch._elastic.reducer import Reducer
from allrail.torch._elastic.replica import Replica


class _Settings:
    """The optimizers' learning rates and other settings, which a scheduler changes."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def state_dict(self) -> dict[str, Any]:
        return {"groups": [group | {"params": None} for group in self._replica.groups()]}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        for group, saved in zip(self._replica.groups(), state["groups"], strict=False):
            group |= saved | {"params": group["params"]}


class Loop:
    def __init__(self, job: Elastic, replica: Replica, loader: DataLoader[Any]) -> None:
        self._job = job
        self._replica = replica
        self._loader, self._batches = take_over(loader, self._iterate, self._length)
        self._sampler = self._batches.sampler
        replica.parts["loader"] = self
        self._restorable = [*replica.changing_parts(), _Settings(replica)]
        for optimizer in replica.optimizers:
            optimizer.register_step_pre_hook(self._before_optimizer_step)
            optimizer.register_step_post_hook(self._after_optimizer_step)
        self.hooks = BackwardHooks(Reducer([], replica.queues, "none"), self._progress)
        self._steps = job.steps(state=replica.share)
        self.step: Step | None = None
        self._restore: Callable[[], None] = lambda: None
        # The epoch that the program is in, until its loop over the loader has ended.
        self._epoch: int | None = None
        self._training: Callable[[], Generator[Any, None, None] | None] = lambda: None
        # The position after the latest batch that the program has got.
        self._cursor = 0
        # How many batches the program has got in this step, and in this loop over the loader.
        self._batches_in_step = 0
        self._batches_in_loop: int | None = None
        # How many batches the program accumulates for a step, as last seen.
        self._accumulation = 1
        # Whether the latest step ended with its epoch, and left gradients for the next.
        self._has_gradients = False
        # Whether the program is in a loop over the loader that is not part of the job's steps.
        self._is_only_reading = False
        # The gradients that are hidden from an optimizer, since their step has failed.
        self._hidden: dict[Tensor, Tensor | None] = {}

    def epochs(self, count: int) -> Iterator[int]:
        while self._open_step():
            epoch = self._sampler.epoch
            if epoch >= count:
                # One more step, with no batch, finishes the job.
                self._job.stop_after(0)
                self._begin_step()
                self._commit()
                continue
            self._epoch = epoch
            yield epoch
            self._epoch = None
            self._leave_loader()
            if self._sampler.epoch == epoch:
                # The program has left the loop over the loader early.
                self._batches.advance_to(self._batches.end)

    def _iterate(self) -> Iterator[Any]:
        if self._epoch != self._sampler.epoch:
            return self._read()
        self._leave_loader()
        training = self._train()
        # A weak reference, so that a `break` ends the generator at once.
        self._training = weakref.ref(training)
        return training

    def _read(self) -> Iterator[Any]:
        self._is_only_reading = True
        try:
            yield from self._loader
        finally:
            self._is_only_reading = False

    def _leave_loader(self) -> None:
        if (training := self._training()) is not None:
            training.close()

    def _length(self) -> int:
        """In a loop, `index + 1 == len(loader)` holds at the last batch, whatever was repeated."""
        if self._batches_in_loop is None:
            return len(self._batches)
        return self._batches_in_loop + self._batches.count_from(self._cursor)

    def _train(self) -> Generator[Any, None, None]:
        self._batches_in_loop = 0
        self.hooks.has_run = False
        try:
            yield from self._take_steps()
        finally:
            self._batches_in_loop = None
            self.hooks.end_batch()
            self._undo_failed_step()

    def _take_steps(self) -> Iterator[Any]:
        assert self._batches_in_loop is not None
        source: Iterator[Any] = iter(())
        members_epoch = None
        while self._epoch == self._sampler.epoch and (step := self._open_step()):
            if step.epoch != members_epoch:
                members_epoch = step.epoch
                source = self._load_for(step)
                self.hooks.use(self._replica.reducer())
            self._begin_step()
            batch = None
            while step.committed is None and self._cursor < self._batches.end:
                batch = next(source)
                self.hooks.begin_batch(
                    step, self._batches.weight(self._cursor, step.rank, step.size)
                )
                self._cursor = min(self._cursor + self._batches.size, self._batches.end)
                self._batches_in_step += 1
                self._batches_in_loop += 1
                yield batch
                self.hooks.end_batch()
            if step.committed is None and not self.hooks.has_run:
                # The program has only evaluated, so the epoch's training is yet to come.
                return
            if step.committed is None and self._commit():
                self._has_gradients = True
            if not step.committed:
                self._cursor = self._sampler.position
                # A new member counts batches from zero, so the others must begin in step with it.
                for _ in range(-self._batches_in_step % self._accumulation):
                    self._batches_in_loop += 1
                    self._restore()
                    yield batch

    def _load_for(self, step: Step) -> Iterator[Any]:
        """This member's batches from the job's position on. Prefetched ones are dropped."""
        self._batches.place = step.rank, step.size
        try:
            return iter(self._loader)
        finally:
            self._batches.place = None

    def _open_step(self) -> Step | None:
        """The step that awaits a vote, or None if the job has finished."""
        if self.step is not None and self.step.committed is None:
            return self.step
        self._undo_failed_step()
        if (step := next(self._steps, None)) is not None:
            self.step = step
        elif not self._job.has_finished:
            # What follows the loop, such as saving the model, is only for a finished job.
            sys.exit(0)
        return step

    def _begin_step(self) -> None:
        self._cursor = self._sampler.position
        self._batches_in_step = 0
        self._restore = self._replica.snapshot(self._restorable)
        self.hooks.begin_step()

    def _undo_failed_step(self) -> None:
        if self.step is not None and self.step.committed is False:
            self._restore()
        self._restore = lambda: None

    def _commit(self) -> bool:
        step = self.step
        assert step is not None
        if self._batches_in_step:
            self.hooks.use(self._replica.reducer())
        if not step._commit_early(
            self.hooks.finish(step) and self._replica.broadcast_buffers(step)
        ):
            return False
        self._has_gradients = False
        if self._batches_in_step:
            if self._cursor < self._batches.end:
                self._accumulation = self._batches_in_step
            self._batches.advance_to(self._cursor)
        return True

    def _before_optimizer_step(
        self, optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        if self.step is None:
            raise InvalidError(
                "the job has not begun: take the epochs from ElasticDataParallel.epochs"
            )
        if self._batches_in_loop is None and self._is_only_reading:
            raise InvalidError("an epoch can train in only one loop over the loader")
        if self._batches_in_loop is None:
            return
        if any(map(callable, [*arguments[1:], named.get("closure")])):
            raise InvalidError("run the backward pass before optimizer.step, and not in a closure")
        if self.step.committed is None:
            self._commit()
        if not self.step.committed:
            self._hidden = {p: p.grad for group in optimizer.param_groups for p in group["params"]}
            optimizer.zero_grad(set_to_none=True)

    def _after_optimizer_step(self, *_: object) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.popitem()
            parameter.grad = gradient

    def _progress(self) -> list[float]:
        rates = sum(float(group.get("lr") or 0) for group in self._replica.groups())
        return [self._sampler.epoch, self._cursor, rates]

    def state_dict(self) -> dict[str, Any]:
        parameters = self._replica.parameters() if self._has_gradients else {}
        gradients = [parameter.grad for parameter in parameters]
        return self._batches.state_dict() | {
            "accumulation": self._accumulation,
            "gradients": gradients,
        }

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self._batches.load_state_dict(state)
        self._accumulation = state["accumulation"]
        self._has_gradients = bool(state["gradients"])
        gradients = iter(state["gradients"])
        for parameter in self._replica.parameters():
            gradient = next(gradients, None)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
