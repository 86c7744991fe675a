"""Which accelerator this process has, and what a call must wait for on it."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

import allrail
from allrail.torch._layout import keeping_lazy_views

# Far above any real backlog. The group's own timeout is for the ranks that wait for this one.
_LIMIT_SECONDS = 1800
# An idle stream answers sooner than the shortest sleep ends.
_SPIN_SECONDS = 50e-6
_LONGEST_SLEEP_SECONDS = 1e-3


def accelerator() -> torch.device | None:
    """The kind of accelerator that PyTorch is built for, even if this host has none."""
    return torch.accelerator.current_accelerator()


def has_accelerator() -> bool:
    # The device's own module counts without starting the driver, which would break a later fork.
    kind = accelerator()
    return kind is not None and bool(torch.get_device_module(kind).device_count())


def is_on_accelerator(tensor: Tensor) -> bool:
    return not tensor.is_cpu and torch.device(tensor.device.type) == accelerator()


def current_streams(tensors: Iterable[Tensor]) -> list[torch.Stream]:
    devices = dict.fromkeys(tensor.device for tensor in tensors if is_on_accelerator(tensor))
    return [torch.accelerator.current_stream(device) for device in devices]


def adopt(devices: Sequence[torch.device]) -> None:
    """A new thread starts on device 0, where CUDA would give every rank a context."""
    if devices:
        torch.accelerator.set_device_index(devices[0])


def record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    """Keeps the allocator from reusing the tensor's storage while `stream` may still use it."""
    # For a lazy view, PyTorch would record a copy instead, and then free that copy twice.
    with keeping_lazy_views():
        tensor.record_stream(stream)


def own_stream(device: torch.device) -> torch.Stream:
    """It has high priority, so that its short kernels do not queue behind the program's."""
    return torch.Stream(device, priority=-1)


# Only one, since CUDA hands out a few streams in turn, and would soon give one of the program's.
_spare_stream = functools.cache(own_stream)


@contextlib.contextmanager
def off_the_programs_streams(devices: Sequence[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for spare in map(_spare_stream, devices):
            # Threads cannot share the object, which remembers the stream that it has replaced.
            stack.enter_context(
                torch.Stream(spare.stream_id, spare.device_index, spare.device_type)
            )
        yield


class EarlierWork:
    """All that is queued on some streams when a call is made."""

    def __init__(self, streams: Iterable[torch.Stream]) -> None:
        self.streams = list(streams)
        self.devices = [stream.device for stream in self.streams]
        self._events = [stream.record_event() for stream in self.streams]
        self._caller = threading.get_ident()

    def wait(self, check_job: Callable[[], None]) -> None:
        """Polls, since waiting for an event would spin a core and could not be interrupted."""
        if threading.get_ident() != self._caller:
            adopt(self.devices)
        start = time.monotonic()
        for device, event in zip(self.devices, self._events, strict=True):
            while not event.query():
                if (waited := time.monotonic() - start) > _LIMIT_SECONDS:
                    raise allrail.TimeoutError(
                        f"{device} has not finished the work before a call in {_LIMIT_SECONDS}s"
                    )
                if waited > _SPIN_SECONDS:
                    check_job()
                    time.sleep(min(waited / 16, _LONGEST_SLEEP_SECONDS))
