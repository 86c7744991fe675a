"""Puts a program's `DataLoader` under the control of an elastic job."""

import copy
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from allrail import InvalidError
from allrail.torch._elastic.sampler import Batches, ElasticSampler


def take_over(
    loader: DataLoader[Any], iterate: Callable[[], Iterator[Any]], length: Callable[[], int]
) -> tuple[DataLoader[Any], Batches]:
    """Makes `loader` call these functions. Returns a copy that still loads, and its batches."""
    batches = _batches_for(loader)
    # DataLoader lets no batch sampler be set after it is built.
    vars(loader)["batch_sampler"] = batches
    plain = copy.copy(loader)
    plain.worker_init_fn = functools.partial(_start_worker, os.getpid(), loader.worker_init_fn)
    methods = {"__iter__": lambda _: iterate(), "__len__": lambda _: length()}
    loader.__class__ = type(type(loader).__name__, (type(loader),), methods)
    return plain, batches


def _batches_for(loader: DataLoader[Any]) -> Batches:
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, ElasticSampler) or loader.batch_size is None:
        raise InvalidError("the loader needs a batch_size, and an ElasticSampler as its sampler")
    if isinstance(loader.batch_sampler, Batches):
        raise InvalidError("the loader already belongs to an ElasticDataParallel")
    if not loader.in_order:
        raise InvalidError("the loader must keep its batches in order, so in_order must be True")
    batches = Batches(sampler, loader.batch_size, loader.drop_last)
    if not len(batches):
        raise InvalidError(
            f"the dataset's {len(sampler.dataset)} samples make no batch of {batches.size}"
        )
    return batches


def _start_worker(member: int, start: Callable[[int], None] | None, number: int) -> None:
    """Launchers send SIGTERM to a member's workers too, but it needs them in order to retire."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_end_when_told_by, args=[member], daemon=True).start()
    if start is not None:
        start(number)


def _end_when_told_by(member: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != member:
        pass
    os._exit(0)
