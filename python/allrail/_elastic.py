"""Elastic jobs, which carry on when members are lost, leave or join."""

import atexit
import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Self

from allrail import _native
from allrail._communicator import Setting, as_text
from allrail._errors import Error, RegroupedError
from allrail._group import Group
from allrail._native import Handover

State = Mapping[str, object] | Callable[[Handover], object]

_open: set[_native.Elastic] = set()


class Step(Group):
    """One step of an elastic job, and the group of the members that take it.

    As a context manager, it votes at the end of the block. A RegroupedError in the block is
    swallowed, and counts as a vote against the step.
    """

    number: int
    """How many steps have been committed before it."""
    epoch: int
    """The epoch grows when the members change or a step fails. Sub-groups last for one epoch."""
    names: list[str]
    """The members' names by rank. Ranks change with the epoch, and names do not."""
    committed: bool | None = None
    """The outcome of the vote, once there is one."""

    def __init__(
        self, job: _native.Elastic, group: _native.Group, number: int, epoch: int, names: list[str]
    ) -> None:
        super().__init__(group)
        self._job = job
        self.number = number
        self.epoch = epoch
        self.names = names

    def commit(self, approve: bool = True) -> bool:
        """Votes, and returns whether the step is committed. All members get the same answer."""
        if self.committed is None:
            self.committed = self._job.commit(bool(approve))
        return self.committed

    def _commit_early(self, approve: bool) -> bool:
        """Like `commit`, but the coordinator records the step while the next one runs."""
        self.committed = self._job.commit_early(self._group, approve)
        return self.committed

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        if error is not None and not isinstance(error, RegroupedError):
            return False
        self.commit(error is None)
        return True


class Elastic:
    """One member of an elastic job. It stays until `close`, or the end of a `with` block."""

    def __init__(self, native: _native.Elastic) -> None:
        self._native = native
        self.name = native.name
        self.max_size = native.max_size
        _open.add(native)

    def steps(self, count: int | None = None, state: State | None = None) -> Iterator[Step]:
        """Yields steps until the job has committed `count`, or this member retires.

        A step that is not committed is yielded again. `state` maps names to the buffers that a
        newcomer copies from a member. It may also be a function that shares them through a
        `Handover`. When the job starts, all members get the state of the newest checkpoint, or
        else of one member.
        """
        if count is not None:
            self.stop_after(count)
        while count != 0 and (turn := self._native.turn()) is not None:
            if isinstance(turn, Handover):
                self._hand_over(turn, {} if state is None else state)
            else:
                yield Step(self._native, *turn)

    def _hand_over(self, handover: Handover, state: State) -> None:
        try:
            if callable(state):
                state(handover)
            else:
                for name in sorted(state):
                    handover.share(name, state[name])
        except RegroupedError:
            pass
        except BaseException:
            _leave(self._native)
            raise
        self._native.end_handover(handover)

    @property
    def has_finished(self) -> bool:
        """Whether this member took the job's last step, so that its state is the final one."""
        return self._native.has_finished

    def stop_after(self, steps: int) -> None:
        """Finishes the job for all members at the next commit that reaches `steps` steps."""
        self._native.stop_after(steps)

    def retire(self) -> None:
        """Asks to leave at the next step boundary, as SIGTERM does. `steps` then ends."""
        self._native.retire()

    def close(self) -> None:
        """Leaves at once. Raises the job's failure or this member's, if there was one."""
        _open.discard(self._native)
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            _leave(self._native)


def join(**settings: Setting) -> Elastic:
    """Takes a seat in an elastic job. Each setting is named like its `ALLRAIL_*` variable."""
    return Elastic(_native.join(as_text(settings)))


def _leave(native: _native.Elastic) -> None:
    _open.discard(native)
    with contextlib.suppress(Error):
        native.close()


@atexit.register
def _leave_all() -> None:
    for native in list(_open):
        _leave(native)
