"""Changes to other libraries that last while any capture needs them."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

_lock = threading.RLock()


class Reversible(Protocol):
    def apply(self) -> None: ...

    def undo(self) -> None: ...


class PatchSet:
    """A context manager that several threads may be in at once, and may leave in any order.

    `plan` gives the changes. The first to enter calls it afresh, since their targets may have been replaced.
    """

    def __init__(self, plan: Callable[[], Iterable[Reversible]]) -> None:
        self._plan = plan
        self._changes: list[Reversible] = []
        self._users = self._suspensions = 0

    def __enter__(self) -> None:
        with _lock:
            if not self._users:
                self._changes = list(self._plan())
            self._count(users=1)

    def __exit__(self, *exception: object) -> None:
        self._count(users=-1)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside it, the changes are undone for every thread."""
        self._count(suspensions=1)
        try:
            yield
        finally:
            self._count(suspensions=-1)

    def _count(self, users: int = 0, suspensions: int = 0) -> None:
        with _lock:
            was_applied = self._is_applied()
            self._users += users
            self._suspensions += suspensions
            if self._is_applied() and not was_applied:
                for change in self._changes:
                    change.apply()
            elif was_applied and not self._is_applied():
                for change in self._changes:
                    change.undo()

    def _is_applied(self) -> bool:
        return self._users > 0 and not self._suspensions


class AttributePatch:
    """`replace(original)` gives the replacement. The original is as the owner or a base holds it, unbound."""

    def __init__(self, owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
        self._owner, self._name = owner, name
        self._inherited = name not in vars(owner)
        self._original = inspect.getattr_static(owner, name)
        self._replacement = replace(self._original)

    def apply(self) -> None:
        setattr(self._owner, self._name, self._replacement)

    def undo(self) -> None:
        # A patch that someone has put over ours stays, and ours does nothing outside a capture.
        if vars(self._owner).get(self._name) is not self._replacement:
            return
        if self._inherited:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)


class Patch(PatchSet):
    """A set of one `AttributePatch`."""

    def __init__(self, owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
        super().__init__(lambda: [AttributePatch(owner, name, replace)])
