"""One exception class for each kind of failure."""

import builtins
from collections.abc import Sequence


class Error(RuntimeError):
    """A failure of allrail. `ranks` lists the world ranks that are at fault."""

    ranks: tuple[int, ...]

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)

    @property
    def rank(self) -> int | None:
        """The first rank at fault, or None if no rank is."""
        return self.ranks[0] if self.ranks else None


class InvalidError(Error, ValueError):
    """A setting or an argument is wrong. Nothing was sent."""


class RefusedError(Error):
    """The coordinator would not admit this rank."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait ran out, though the ranks it waited for may be alive."""


class RankLostError(Error):
    """A rank died, froze or cannot be reached."""


class RankLeftError(Error):
    """A rank that was still needed closed its communicator."""


class MismatchError(Error):
    """Ranks disagree about a call or a setting."""

    # The latest message, from which closing can tell whether the program has seen this mismatch.
    _latest = ""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message, ranks)
        MismatchError._latest = message


class AbortedError(Error):
    """A rank aborted the job."""


class LimitError(Error):
    """A stated limit was exceeded."""


class ClosedError(Error):
    """The communicator is closed, or belongs to the process that this one was forked from."""


class RegroupedError(Error):
    """The call's epoch of an elastic job has ended. The job goes on with the next."""


class StorageError(Error):
    """A shard is damaged, or a store's disk or callback has failed."""
