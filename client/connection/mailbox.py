"""Calls that any thread leaves for one other thread, which sleeps on a descriptor."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections import deque
from collections.abc import Callable

_BATCH = 64


class Mailbox:
    def __init__(self) -> None:
        self.calls: deque[Callable[[], object]] = deque()
        self._asleep = False
        self._wake_r, self._wake_w = os.pipe()
        for descriptor in (self._wake_r, self._wake_w):
            os.set_blocking(descriptor, False)
            weakref.finalize(self, os.close, descriptor).atexit = False

    def post(self, call: Callable[[], object], first: bool = False) -> None:
        """It takes no lock, so a finalizer may use it."""
        (self.calls.appendleft if first else self.calls.append)(call)
        if self._asleep:
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_w, b"!")

    def run_some(self) -> None:
        for _ in range(min(len(self.calls), _BATCH)):
            self.calls.popleft()()

    def sleep(self, wait: Callable[[int, float], bool], timeout: float) -> None:
        """`wait(descriptor, timeout)` says whether it ended because the descriptor became readable."""
        self._asleep = True
        try:
            if not self.calls and wait(self._wake_r, timeout):
                os.read(self._wake_r, 256)
        finally:
            self._asleep = False
