"""Overlaps the copies out of a device, the network, and the copies back."""

import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator

import torch
from torch import Tensor

from allrail import Group
from allrail.torch._staging.devices import own_stream, record_stream
from allrail.torch._staging.pieces import Piece, Transfer
from allrail.torch._staging.pool import Pool


class Copier:
    """Copies in one direction, on a stream of its own for each device."""

    def __init__(self, *, is_to_host: bool) -> None:
        self._is_to_host = is_to_host
        self._streams: dict[torch.device, torch.Stream] = {}

    def stream(self, device: torch.device) -> torch.Stream:
        if device not in self._streams:
            self._streams[device] = own_stream(device)
        return self._streams[device]

    def copy(self, views: Iterable[Tensor], host: Tensor) -> list[torch.Event]:
        """Starts copies between `views` and consecutive parts of `host`."""
        events = []
        start = 0
        for device, neighbours in itertools.groupby(views, lambda view: view.device):
            stream = None if device.type == "cpu" else self.stream(device)
            with contextlib.nullcontext() if stream is None else stream:
                for view in neighbours:
                    part = host[start : start + view.numel()].view(view.shape)
                    start += view.numel()
                    if stream is not None:
                        # In case the program frees the storage itself during the copy.
                        record_stream(view, stream)
                    if self._is_to_host:
                        # CUDA would resolve a lazy view on the host, before the copy has ended.
                        part.copy_(view.resolve_conj().resolve_neg(), non_blocking=True)
                    else:
                        view.copy_(part, non_blocking=True)
            if stream is not None:
                events.append(stream.record_event())
        return events


class Pipeline:
    """Runs one transfer at a time."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._to_host = Copier(is_to_host=True)
        self._to_device = Copier(is_to_host=False)

    @contextlib.contextmanager
    def on_own_streams(self, devices: Iterable[torch.device]) -> Iterator[None]:
        """Keeps the block's kernels off the program's streams, and waits for them at its end."""
        with contextlib.ExitStack() as stack:
            for device in devices:
                stream = self._to_host.stream(device)
                stack.callback(stream.synchronize)
                stack.enter_context(stream)
            yield

    def run(self, transfer: Transfer, group: Group, is_pinned: bool) -> None:
        """Each turn takes every piece that is under way through one more of its stages."""
        # Newest first, so that the network has its next piece before this thread waits for it.
        moving: deque[Generator[bool, None, None]] = deque()

        def advance() -> None:
            for piece in list(moving):
                if not next(piece, False):
                    moving.pop()

        factor = transfer.source.factor
        if isinstance(factor, Tensor):
            with self.on_own_streams([] if factor.is_cpu else [factor.device]):
                transfer.source.factor = factor.item()
        # A tensor from inference mode can be written only in that mode.
        with torch.inference_mode(any(map(Tensor.is_inference, transfer.target.tensors))):
            try:
                for piece in transfer.pieces:
                    moving.appendleft(self._move(transfer, piece, group, is_pinned))
                    advance()
                while moving:
                    advance()
            finally:
                for unfinished in moving:
                    unfinished.close()

    def _move(
        self, transfer: Transfer, piece: Piece, group: Group, is_pinned: bool
    ) -> Generator[bool, None, None]:
        """The four stages of a piece. Each but the first waits for the one before it."""
        slot = self._pool.take(group, is_pinned)
        memory = slot.memory.view(transfer.source.dtype)
        input = memory[: sum(map(len, piece.reads))]
        if transfer.is_in_place and piece.reads:
            output = input
        else:
            output = memory[len(input) : len(input) + sum(map(len, piece.writes))]
        copies: list[torch.Event] = []
        try:
            copies = self._to_host.copy(transfer.source.views(piece.reads), input)
            yield True
            _await(copies)
            if (factor := transfer.source.factor) is not None:
                input.mul_(factor)
            call = piece.start(input, output)
            yield True
            call.wait()
            copies = self._to_device.copy(transfer.target.views(piece.writes), output)
            yield True
        finally:
            # Also after a failure, since the program may then free its tensors.
            _await(copies)
        # A failed piece's call may still use the slot, so that is not reused.
        self._pool.give_back(slot)


def _await(events: list[torch.Event]) -> None:
    while events:
        events.pop().synchronize()
