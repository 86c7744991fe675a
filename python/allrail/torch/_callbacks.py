"""Gives the collectives that futures' callbacks make the same place in every rank's order.

A callback runs at once if its future is complete, and otherwise later on another thread, where its
calls would race with the program's next. So attaching a callback takes a place in the group's
order, and later calls are held back until it has returned. The order is then as if every callback
had run at once. A group runs one collective at a time anyway, and the caller does not wait.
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
        # The calls that are held back, and the scopes of callbacks. Each stays until it is over.
        self._queue: deque[Callable[[], None] | Scope] = deque()
        # The callbacks that may still make calls in it: its own, and other groups' inside that.
        self._callbacks = 0

    def is_clear(self) -> bool:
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
        """Takes a place for the calls of `callback`, and returns what is to run in its stead."""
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
        """The scope whose first entry is a call that may be made. It drops those that are over."""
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
        """That of the calls which this thread makes."""
        return _running.scopes.get(self, self.program)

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
    """PyTorch's futures have no hook for this, and one that can carry an error has no subclass."""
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
