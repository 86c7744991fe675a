"""Sends and receives device tensors.

The sender announces a message under its tag at once, so messages match in the usual order. The rest
has private tags: the sender says that its device is ready, the receiver answers when it has slots,
and the pieces follow. So slots are held only while both ends are moving data, or while a receiver
waits for the sender's slots, whose holder waits for no other.
"""

import itertools
import threading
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
from allrail.torch._staging.tasks import Staging, Task

# `dist.send` and `dist.recv` pass no complex tensor on, so none can be taken for an announcement.
_ANNOUNCEMENT = torch.complex128
# PyTorch's tags have 32 bits, so those from here on are free.
_PRIVATE_TAG = 1 << 62


class Messages:
    """One job's. In each direction, one message at a time moves its pieces."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._numbers = itertools.count(1)
        self._sending = threading.Lock()
        self._receiving = threading.Lock()
        self._outward = Pipeline(staging.pool)
        self._inward = Pipeline(staging.pool)

    def send(self, group: Group, untimed: Queue, values: Chain, to: int, tag: int) -> Any:
        staging = self._staging
        number = next(self._numbers)
        go_tag, data_tag = _tags(number)
        earlier = EarlierWork(current_streams(values.tensors))
        announcement = _announcement(complex(number, values.numel()))
        announced = untimed.send(capsule(announcement), to, tag)
        with staging.ending_job_on_failure():
            go = untimed.receive(bytearray(), to, go_tag)

        def send() -> None:
            with staging.ending_job_on_failure():
                staging.await_device(earlier)
                ready = untimed.send(b"", to, data_tag)
                _await(go, f"a send with tag {tag} timed out: rank {to} did not receive it")
                announced.wait()
                ready.wait()
                queue = self._queue(group)
                pieces = message_pieces(values, lambda part: queue.send(part, to, data_tag), True)
                with self._sending, staging.working():
                    self._outward.run(pieces, group, is_pinned=True)

        task = Task(staging, send)
        task.awaited = go
        staging.start(None, task)
        return task

    def receive(
        self, group: Group, untimed: Queue, out: Chain, source: int | None, tag: int
    ) -> Any:
        staging = self._staging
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
                staging.abort(message)
                raise allrail.MismatchError(message, [group.world_ranks[sender]])
            go_tag, data_tag = _tags(number)
            queue = self._queue(group)
            pieces = message_pieces(out, lambda part: queue.receive(part, sender, data_tag), False)
            with staging.ending_job_on_failure():
                task.awaited = ready = untimed.receive(bytearray(), sender, data_tag)
                _await(ready, f"a receive with tag {tag} timed out: rank {sender}'s device is late")
                staging.await_device(earlier)
                with self._receiving, staging.working():
                    queue.send(b"", sender, go_tag).wait()
                    self._inward.run(pieces, group, is_pinned=True)
            return sender

        task = Task(staging, receive)
        task.awaited = task.match = announced
        staging.start(None, task)
        return task

    def _queue(self, group: Group) -> Queue:
        return WaitingQueue(group, self._staging.room, None)


def _await(call: Pending, timeout_message: str) -> None:
    """The call's own message would name a private tag."""
    try:
        call.wait()
    except allrail.TimeoutError as error:
        raise allrail.TimeoutError(timeout_message, error.ranks) from None


def _announcement(number_and_count: complex) -> torch.Tensor:
    return torch.tensor([number_and_count], dtype=_ANNOUNCEMENT, device="cpu")


def _tags(number: int) -> tuple[int, int]:
    """The receiver's tag and the sender's. They differ, since each rank numbers its own sends."""
    return _PRIVATE_TAG + 2 * number, _PRIVATE_TAG + 2 * number + 1
