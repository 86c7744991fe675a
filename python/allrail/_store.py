"""Records of which every rank keeps a shard on its own disk."""

import abc
import threading
from collections.abc import Sequence
from typing import Self

from allrail import _native
from allrail._errors import Error
from allrail._native import Shard

Key = str | Sequence[int]
"""A name, or tokens. The store gives tokens back as a tuple."""


class Shards(abc.ABC):
    """The callbacks through which a rank serves rank 0's calls. An exception fails that call."""

    @abc.abstractmethod
    def supply(self, key: Key) -> object:
        """Returns this rank's buffer, or list of buffers, when rank 0 puts a record."""

    @abc.abstractmethod
    def receive(self, key: Key, shard: Shard) -> None:
        """Takes this rank's shard when rank 0 gets a record."""

    def truncated_length(self, key: Key, shorter: Key, length: int) -> int:
        """How many of this rank's `length` bytes to keep when rank 0 truncates a record."""
        raise NotImplementedError("it does not truncate")

    def failed(self, key: Key, error: Error) -> None:  # noqa: B027
        """The call about `key` has failed on some rank, so discard whatever was received for it."""


class Store:
    """Records of which every rank keeps a shard on its own disk.

    Either every rank makes each call, with the same key and its own bytes, or rank 0 makes the
    calls and the others `serve`.
    """

    capacity: int
    """The smallest budget that a rank has offered."""

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        self._lock = threading.RLock()
        self.capacity = native.capacity

    def put(self, key: Key, *buffers: object) -> None:
        """Stores the buffers' bytes, one after another. They are on disk when it returns."""
        with self._lock:
            self._native.put(key, buffers)

    def get(self, key: Key) -> bytes | None:
        """This rank's shard of a record, if there is one. A damaged record is a StorageError."""
        with self._lock:
            return self._native.get(key)

    def get_into(self, key: Key, *buffers: object) -> bool:
        """`get` into buffers that the shard fills exactly. Returns whether there is a record."""
        with self._lock:
            return self._native.get_into(key, buffers)

    def truncate(self, key: Key, shorter: Key, length: int) -> bool:
        """Keeps `length` bytes of this rank's shard, under `key` or a prefix of its tokens."""
        with self._lock:
            return self._native.truncate(key, shorter, length)

    def delete(self, key: Key) -> bool:
        """Removes a record, and returns whether there was one."""
        with self._lock:
            return self._native.delete(key)

    def list(self) -> list[Key]:
        """Every key in order, names first."""
        with self._lock:
            return self._native.list()

    def longest_prefix(self, tokens: Sequence[int]) -> int | None:
        """The greatest `n` for which `tokens[:n]` is the key of a record."""
        with self._lock:
            return self._native.longest_prefix(tokens)

    def serve(self, shards: Shards) -> None:
        """On any rank but 0: takes part in rank 0's calls until rank 0 closes the store."""
        self._native.serve(shards)

    def close(self) -> None:
        """Releases the directory without waiting for other ranks. Their further calls fail."""
        with self._lock:
            self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
