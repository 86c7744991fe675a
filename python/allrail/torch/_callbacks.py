"""Orders the collectives that futures' callbacks make in the same way on every rank.

A callback runs at once if its future is complete. Otherwise it runs later on another thread, where
its calls would race with the program's next call. So attaching a callback reserves a position in
the group's order, and later calls are held back until the callback has returned. The order is then
as if every callback had run at once. This costs little: a group runs one collective at a time
anyway, and an asynchronous call still returns at once.
"""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch


class Scope:
    """The calls of one group that the program makes, or that one callback makes."""

    def __init__(self, order: "CallbackOrder", parent: "Scope | None") -> None:
        self._order = order
        self._parent = parent
        # The held calls and the scopes of callbacks, in order. Each stays until it has finished.
        self._queue: deque[Callable[[], None] | Scope] = deque()
        # How many callbacks may still make calls in this scope. These are the scope's own callback,
        # and other groups' callbacks that were attached inside it.
        self._callbacks = 0

    def is_unblocked(self) -> bool:
        """Whether a call may be made now."""
        if self._queue:
            return False
        with self._order.changed:
            scope = self
            while (parent := scope._parent) is not None:
                if parent._queue[0] is not scope:
                    return False
                scope = parent
            return True

    def has_held_calls(self) -> bool:
        with self._order.changed:
            return any(not isinstance(each, Scope) or each.has_held_calls() for each in self._queue)

    def hold(self, make: Callable[[], None]) -> None:
        """Calls `make`, which must not raise, when its turn has come."""
        with self._order.changed:
            self._queue.append(functools.partial(_run_in, _running.scopes, make))
        self._order.release()

    def attach(self, callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Reserves a position for the calls of `callback`, and returns a wrapper to run instead."""
        scope = Scope(self._order, self)
        scopes = {**_running.scopes, self._order: scope}
        for each in scopes.values():
            each._count_callbacks(1)
        with self._order.changed:
            self._queue.append(scope)

        def run(future: Any) -> Any:
            try:
                return _run_in(scopes, functools.partial(callback, future))
            finally:
                for each in scopes.values():
                    each._count_callbacks(-1)
                    each._order.release()

        return run

    def _count_callbacks(self, change: int) -> None:
        with self._order.changed:
            self._callbacks += change

    def next_held(self) -> "Scope | None":
        """The scope whose first entry is a held call that may run. Removes finished scopes."""
        while self._queue:
            if not isinstance(first := self._queue[0], Scope):
                return self
            if (scope := first.next_held()) or first._queue or first._callbacks:
                return scope
            self._queue.popleft()
        return None


class _Running(threading.local):
    """For each group, the innermost of its callbacks that this thread is in."""

    def __init__(self) -> None:
        self.scopes: dict[CallbackOrder, Scope] = {}


_running = _Running()
_origins: "weakref.WeakKeyDictionary[Any, CallbackOrder]" = weakref.WeakKeyDictionary()


def _run_in(scopes: "dict[CallbackOrder, Scope]", task: Callable[[], Any]) -> Any:
    outer = _running.scopes
    _running.scopes = scopes
    try:
        return task()
    finally:
        _running.scopes = outer


class CallbackOrder:
    """One group's scopes."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.program = Scope(self, None)
        self._is_releasing = False

    @property
    def scope(self) -> Scope:
        """The scope of the calls that this thread makes."""
        return _running.scopes.get(self, self.program)

    def is_idle(self) -> bool:
        """Whether no callback is waiting to run, and this thread is in none."""
        return not (self.program._queue or _running.scopes)

    def is_in_another_groups_callback(self) -> bool:
        return bool(_running.scopes) and self not in _running.scopes

    def follow(self, future: Any) -> None:
        """Orders the callbacks of `future`, and of the futures that they make."""
        _origins[future] = self

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> bool:
        with self.changed:
            return self.changed.wait_for(condition, seconds)

    def release(self) -> None:
        """Makes the held calls whose turn has come, unless another thread is doing so."""
        while True:
            with self.changed:
                if self._is_releasing:
                    return
                scope = self.program.next_held()
                self.changed.notify_all()
                if scope is None:
                    return
                make = scope._queue[0]
                self._is_releasing = True
            assert not isinstance(make, Scope)
            try:
                make()
            finally:
                with self.changed:
                    scope._queue.popleft()
                    self._is_releasing = False


def _intercept(name: str) -> None:
    """Patches the method of PyTorch's futures that is called `name`, to order its callbacks.

    Futures have no hook for this, and a future that can carry an error cannot be of a subclass.
    """
    original = getattr(torch._C.Future, name)

    @functools.wraps(original)
    def attach(future: Any, callback: Callable[[Any], Any]) -> Any:
        if (order := _origins.get(future)) is None:
            return original(future, callback)
        if (result := original(future, order.scope.attach(callback))) is not None:
            order.follow(result)
        return result

    setattr(torch._C.Future, name, attach)


_intercept("then")
_intercept("add_done_callback")
