"""Replaces an attribute while any capture needs it replaced."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any

_lock = threading.RLock()


class Patch:
    """A context manager that several threads may be in at once, and may leave in any order.

    `replace(original)` gives the replacement. The original is as the owner or a base holds it, unbound.
    """

    def __init__(self, owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._replace = owner, name, replace
        self._users = 0
        self._inherited = False
        self._original: Any = None
        self._replacement: Any = None

    def __enter__(self) -> None:
        with _lock:
            if not self._users:
                self._inherited = self._name not in vars(self._owner)
                self._original = inspect.getattr_static(self._owner, self._name)
                self._replacement = self._replace(self._original)
                setattr(self._owner, self._name, self._replacement)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self._users -= 1
            # A patch that someone has laid over ours stays, and ours does nothing outside a capture.
            if self._users or vars(self._owner).get(self._name) is not self._replacement:
                return
            if self._inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._original)
