"""Makes collectives on plain tensors without PyTorch's dispatcher.

The dispatcher, and checking tensors in Python, cost many times as much as a small call. So a call
that nothing observes goes straight to the native library.
"""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allrail.torch._profiler import is_profiling
from allrail.torch._reductions import op_of
from allrail.torch._versions import HAS_PYTHON_BACKENDS, add_old_names
from allrail.torch._work import Work

if TYPE_CHECKING or HAS_PYTHON_BACKENDS:
    from allrail.torch._dispatch import DispatchingGroup as GeneralGroup
else:
    from allrail.torch._undispatched import UndispatchedGroup as GeneralGroup

_included_keys = torch._C._dispatch_tls_local_include_set
# Every tracer, dispatch mode and transform includes a key beyond these. Inference drops one.
_INFERENCE_KEYS = torch.DispatchKeySet(torch.DispatchKey.BackendSelect)
_USUAL_KEYS = {
    keys.raw_repr()
    for keys in (_INFERENCE_KEYS, _INFERENCE_KEYS.add(torch.DispatchKey.ADInplaceOrView))
}


class ShortcutGroup(GeneralGroup):
    """Each method matches its arguments as `torch.distributed`'s function passes them."""

    # Whether hooks or checks must see every call.
    _checked: bool

    def _try(
        self,
        opts: Any,
        operation: str,
        input: object,
        output: object,
        root: int | None = None,
        reduces: bool = False,
    ) -> Work | None:
        """Makes the call, unless it needs the general path."""
        if self._checked or is_profiling() or _included_keys().raw_repr() not in _USUAL_KEYS:
            return None
        if (op := op_of(opts.reduceOp) if reduces else "sum") is None:
            return None
        return self._backend.try_on_plain_tensors(opts, operation, input, output, op, root)

    def allreduce(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [[tensor], c10d.AllreduceOptions() as opts]:
                if work := self._try(opts, "all-reduce", tensor, tensor, None, True):
                    return work
        return super().allreduce(*arguments, **named)

    def reduce(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [[tensor], c10d.ReduceOptions() as opts]:
                if work := self._try(opts, "reduce", tensor, tensor, opts.rootRank, True):
                    return work
        return super().reduce(*arguments, **named)

    def broadcast(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [[tensor], c10d.BroadcastOptions() as opts]:
                if work := self._try(opts, "broadcast", None, tensor, opts.rootRank):
                    return work
        return super().broadcast(*arguments, **named)

    def all_gather_single(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [Tensor() as output, Tensor() as input, c10d.AllgatherOptions() as opts]:
                if work := self._try(opts, "all-gather", input, output):
                    return work
        return super().all_gather_single(*arguments, **named)

    def allgather(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [[list() as outputs], [input], c10d.AllgatherOptions() as opts]:
                if work := self._try(opts, "all-gather", input, outputs):
                    return work
        return super().allgather(*arguments, **named)

    def gather(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [[] | [list()] as outputs, [input], c10d.GatherOptions() as opts]:
                root = opts.rootRank
                if work := self._try(opts, "gather", input, self._at_root(outputs, root), root):
                    return work
        return super().gather(*arguments, **named)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or c10d.GatherOptions()
        if work := self._try(opts, "gather", input, output, opts.rootRank):
            return work
        if input.is_cuda and self._backend.replaces_gloo:
            return super().gather_single(output, input, opts)
        # Before 2.16, PyTorch does not pass this one on to a Python backend.
        return self._backend.gather_single(output, input, opts)

    gather_into_tensor = gather_single

    def scatter(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [[output], [] | [list()] as inputs, c10d.ScatterOptions() as opts]:
                root = opts.rootRank
                if work := self._try(opts, "scatter", self._at_root(inputs, root), output, root):
                    return work
        return super().scatter(*arguments, **named)

    def _at_root(self, lists: Any, root: int) -> object:
        return lists[0] if lists and root == self._backend.group_rank else None

    def reduce_scatter_single(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [Tensor() as output, Tensor() as input, c10d.ReduceScatterOptions() as opts]:
                if work := self._try(opts, "reduce-scatter", input, output, None, True):
                    return work
        return super().reduce_scatter_single(*arguments, **named)

    def reduce_scatter(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [[output], [list() as inputs], c10d.ReduceScatterOptions() as opts]:
                if work := self._try(opts, "reduce-scatter", inputs, output, None, True):
                    return work
        return super().reduce_scatter(*arguments, **named)

    def all_to_all_single(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [Tensor() as output, Tensor() as input, [], [], c10d.AllToAllOptions() as opts]:
                if work := self._try(opts, "all-to-all", input, output):
                    return work
        return super().all_to_all_single(*arguments, **named)

    def alltoall(self, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case [list() as outputs, list() as inputs, c10d.AllToAllOptions() as opts]:
                if work := self._try(opts, "all-to-all", inputs, outputs):
                    return work
        return super().alltoall(*arguments, **named)

    def barrier(self, *arguments: Any, **named: Any) -> Any:
        opts = named.get("opts")
        if isinstance(opts, c10d.BarrierOptions):
            if work := self._try(opts, "barrier", None, None):
                return work
            # Other ranks may have taken the shortcut, so this call must not go to a GPU's backend.
            opts.device = torch.device("cpu")
        return super().barrier(*arguments, **named)


def _hide_from_compiler() -> None:
    """Makes `torch.compile` run these methods as they are. It fails if it traces into them.

    `torch.compiler.disable` does the same, but costs microseconds in every call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in [*vars(ShortcutGroup).values(), *vars(GeneralGroup).values()]:
        if inspect.isfunction(method):
            frames.set_code_exec_strategy(method.__code__, skip)


add_old_names(ShortcutGroup)
_hide_from_compiler()
