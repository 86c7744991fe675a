"""Small agreements between ranks, which need no links."""

from collections.abc import Sequence
from dataclasses import dataclass

from allrail import _native


@dataclass(frozen=True)
class Vote:
    """The outcome of a vote. It is true if no rank objected."""

    objections: dict[int, str]
    """The reason of each rank of the group that objected."""

    def __bool__(self) -> bool:
        return not self.objections


class Agreement:
    """An agreement that a group's ranks are about to make.

    All ranks must use the same name and call the same method. That method returns once all ranks
    have called it. A timeout names the ranks that are missing.
    """

    def __init__(self, native: _native.Agreement) -> None:
        self._native = native

    def exchange(self, record: str | bytes) -> list[bytes]:
        """Returns every rank's record of up to 64 KiB, by rank."""
        return self._native.exchange(record.encode() if isinstance(record, str) else record)

    def require_equal(self, value: str | bytes) -> None:
        """Raises a MismatchError that names the ranks that differ, unless all values are equal."""
        self._native.require_equal(value.encode() if isinstance(value, str) else value)

    def minimum(self, capacities: Sequence[int]) -> list[int]:
        """The smallest of the ranks' capacities, component by component. A zero is an error."""
        return self._native.minimum(capacities)

    def vote(self, objection: str | None = None) -> Vote:
        """Approves, or objects with the given reason. The vote passes only if no rank objects."""
        return Vote(dict(self._native.vote(objection)))
