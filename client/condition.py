"""A condition that an exception from a signal's handler cannot leave locked.

`threading.Condition` takes and frees its lock in Python code, between whose steps a handler may raise.
"""

from __future__ import annotations

import _thread
import math
import threading
import time
from collections.abc import Callable


class SignalSafeCondition(_thread.RLock):  # type: ignore[misc]
    """`with` is the C lock's own, and each waiter sleeps on a lock that no other waiter needs."""

    def __init__(self) -> None:
        self._sleepers: list[threading.Lock] = []

    def notify_all(self) -> None:
        with self:
            for sleeper in self._sleepers[:]:
                if sleeper.locked():
                    sleeper.release()

    def wait_for(self, predicate: Callable[[], bool], timeout: float | None) -> bool:
        """Unlike that of `threading.Condition`, it is called without the lock."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        sleeper = threading.Lock()
        self._sleepers.append(sleeper)
        try:
            while not predicate():
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                sleeper.acquire(timeout=min(left, threading.TIMEOUT_MAX))
            return True
        finally:
            self._sleepers.remove(sleeper)
