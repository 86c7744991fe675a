"""Cuts a dataset into batches that do not depend on who is in the job."""

import warnings
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Sampler

from allrail import Elastic, InvalidError, MismatchError


class ElasticSampler(Sampler[int]):
    """Replaces `DistributedSampler`. Each sample is trained on exactly once an epoch.

    A step has the samples that `num_replicas` ranks of DDP would take together, and its members
    share them. By default that number is the job's maximum size.
    """

    def __init__(
        self,
        job: Elastic,
        dataset: Sized,
        num_replicas: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if num_replicas is not None and num_replicas < 1:
            raise InvalidError(f"num_replicas must be at least 1, not {num_replicas}")
        self.dataset = dataset
        self.num_replicas = num_replicas or job.max_size
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        """The epoch that the job is in."""
        self.position = 0
        """How many of that epoch's samples the job has trained on."""

    def set_epoch(self, epoch: int) -> None:
        """Does nothing, since the epoch is part of the job's state."""

    def order(self) -> Tensor:
        """All samples of the epoch, in the order in which the job takes them."""
        if not self.shuffle:
            return torch.arange(len(self.dataset))
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return torch.randperm(len(self.dataset), generator=generator)

    def __iter__(self) -> Iterator[int]:
        """The first replica's samples. Training does not use this."""
        return iter(self.order()[:: self.num_replicas].tolist())

    def __len__(self) -> int:
        return len(range(0, len(self.dataset), self.num_replicas))


class Batches:
    """A data loader's batch sampler: one member's share of each of the job's batches."""

    def __init__(self, sampler: ElasticSampler, batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self._own_size = batch_size
        self._drop_last = drop_last
        # The samples in a batch, for all members together.
        self.size = batch_size * sampler.num_replicas
        # The rank and the number of members of the next iteration. None outside training.
        self.place: tuple[int, int] | None = None

    @property
    def end(self) -> int:
        """The position at which an epoch ends."""
        count = len(self.sampler.dataset)
        return count - count % self.size if self._drop_last else count

    def count_from(self, position: int) -> int:
        return len(range(position, self.end, self.size))

    def __len__(self) -> int:
        return self.count_from(0)

    def __iter__(self) -> Iterator[list[int]]:
        first = self.sampler.position if self.place else 0
        rank, members = self.place or (0, self.sampler.num_replicas)
        order = self.sampler.order()
        batches = (order[start : start + self.size] for start in range(first, self.end, self.size))
        # A member with no share must still run the loop's body. Its samples get no weight.
        return (
            batch[self._share(len(batch), rank, members)].tolist()
            or batch[: self._own_size].tolist()
            for batch in batches
        )

    def weight(self, position: int, rank: int, members: int) -> float:
        """The fraction of the batch at `position` that this rank has."""
        count = min(self.size, self.end - position)
        return len(range(count)[self._share(count, rank, members)]) / count

    def _share(self, count: int, rank: int, members: int) -> slice:
        # Fewer members take a short batch, since BatchNorm cannot train on a single sample.
        takers = max(1, min(members, count // min(2, self._own_size)))
        return slice(rank, count, takers) if rank < takers else slice(0)

    def advance_to(self, position: int) -> None:
        self.sampler.position = position
        if position >= self.end:
            self.sampler.epoch += 1
            self.sampler.position = 0

    def state_dict(self) -> dict[str, Any]:
        sampler = self.sampler
        return {
            "samples": len(sampler.dataset),
            "batch": self.size,
            "batch_size": self._own_size,
            "drop_last": self._drop_last,
            "shuffle": sampler.shuffle,
            "seed": sampler.seed,
            "epoch": sampler.epoch,
            "position": sampler.position,
        }

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        sampler = self.sampler
        if state["samples"] != len(sampler.dataset):
            raise MismatchError(
                f"the job's dataset has {state['samples']} samples,"
                f" but this member's has {len(sampler.dataset)}"
            )
        if state["batch"] != self.size:
            warnings.warn(
                f"the job keeps its batches of {state['batch']} samples in all,"
                f" though this member's settings give {self.size}",
                stacklevel=1,
            )
        self.size = state["batch"]
        self._own_size = state["batch_size"]
        self._drop_last = state["drop_last"]
        sampler.shuffle = state["shuffle"]
        sampler.seed = state["seed"]
        sampler.epoch = state["epoch"]
        sampler.position = state["position"]
