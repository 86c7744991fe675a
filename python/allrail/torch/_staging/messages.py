"""Sends and receives device tensors.

The sender announces a message under its tag at once, so messages match in the usual order. The
receiver answers when it has slots, and the pieces follow under a private tag. So a message holds no
slot until it is matched, and the holder of a sender's slots waits for no other slot.
"""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

import allrail
from allrail import Group, Pending, Queue
from allrail.torch._buffers import capsule
from allrail.torch._room import WaitingQueue
from allrail.torch._staging.chain import Chain
from allrail.torch._staging.devices import EarlierWork, current_streams
from allrail.torch._staging.pieces import message_pieces
from allrail.torch._staging.pipeline import Pipeline
from allrail.torch._staging.stager import Staging, Task

# `dist.send` and `dist.recv` pass no complex tensor on, so none can be taken for an announcement.
_ANNOUNCEMENT = torch.complex128
# PyTorch's tags have 32 bits, so those from here on are free.
_PRIVATE_TAG = 1 << 62
# How long a rank that closes waits for receives to match its sends.
_CLOSE_SECONDS = 10.0


class Messages:
    """One job's. In each direction, one message at a time moves its pieces."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._numbers = itertools.count(1)
        self._sending = threading.Lock()
        self._receiving = threading.Lock()
        self._outward = Pipeline(staging.pool)
        self._inward = Pipeline(staging.pool)
        # For each message, whether it is a send. Its thread keeps it alive until it has ended.
        self._tasks: weakref.WeakKeyDictionary[Task, bool] = weakref.WeakKeyDictionary()

    def send(self, group: Group, untimed: Queue, values: Chain, to: int, tag: int) -> Any:
        number = next(self._numbers)
        go_tag, piece_tag = _tags(number)
        earlier = EarlierWork(current_streams(values.tensors))
        announcement = _announcement(complex(number, values.numel()))
        announced = untimed.send(capsule(announcement), to, tag)
        with self._staging.ending_job_on_failure():
            go = untimed.receive(bytearray(), to, go_tag)

        def send() -> None:
            with self._staging.ending_job_on_failure():
                try:
                    go.wait()
                except allrail.TimeoutError as error:
                    message = f"a send with tag {tag} timed out: rank {to} did not receive it"
                    raise allrail.TimeoutError(message, error.ranks) from None
                announced.wait()
                earlier.wait(self._staging.check_job)
                queue = self._queue(group)
                pieces = message_pieces(values, lambda part: queue.send(part, to, piece_tag), True)
                with self._sending:
                    self._outward.run(pieces, group, is_pinned=True)

        return self._start(send, go, is_send=True)

    def receive(
        self, group: Group, untimed: Queue, out: Chain, source: int | None, tag: int
    ) -> Any:
        earlier = EarlierWork(current_streams(out.tensors))
        announcement = _announcement(0)
        announced = untimed.receive(capsule(announcement), source, tag)

        def receive() -> int:
            try:
                sender: int = announced.wait()
            except allrail.MismatchError as error:
                hint = "a device tensor can only receive a device tensor"
                raise allrail.MismatchError(f"{error}; {hint}", error.ranks) from None
            number, count = map(int, torch.view_as_real(announcement).flatten().tolist())
            if count != out.numel():
                message = f"rank {sender} sent {count} elements to a receive of {out.numel()}"
                self._staging.abort(message)
                raise allrail.MismatchError(message, [group.world_ranks[sender]])
            go_tag, piece_tag = _tags(number)
            queue = self._queue(group)
            pieces = message_pieces(out, lambda part: queue.receive(part, sender, piece_tag), False)
            with self._staging.ending_job_on_failure():
                earlier.wait(self._staging.check_job)
                with self._receiving:
                    queue.send(b"", sender, go_tag).wait()
                    self._inward.run(pieces, group, is_pinned=True)
            return sender

        return self._start(receive, announced, is_send=False)

    def finish(self) -> None:
        """Waits for the messages that are matched, and for a while for receives to match sends."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        for task, is_send in list(self._tasks.items()):
            patience = max(deadline - time.monotonic(), 0) if is_send else 0
            if task.opening is not None and task.opening.wait_for(patience):
                task.wait_for(math.inf)

    def _queue(self, group: Group) -> Queue:
        return WaitingQueue(group, self._staging.room, None)

    def _start(self, body: Callable[[], object], opening: Pending, is_send: bool) -> Task:
        task = Task(self._staging, body)
        task.opening = opening
        self._tasks[task] = is_send
        self._staging.start(None, task)
        return task


def _announcement(number_and_count: complex) -> torch.Tensor:
    return torch.tensor([number_and_count], dtype=_ANNOUNCEMENT, device="cpu")


def _tags(number: int) -> tuple[int, int]:
    """The tags of the receiver's answer and of the pieces. Each rank numbers its own sends."""
    return _PRIVATE_TAG + 2 * number, _PRIVATE_TAG + 2 * number + 1
