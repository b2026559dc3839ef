"""Runs calls in order, away from the thread that asks for them."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable

log = logging.getLogger("opscope.client")


class SerialExecutor:
    """It has a thread only while it has work. Unlike an executor's, that never holds up Python's exit."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, call: Callable[[], object]) -> None:
        with self._lock:
            self._calls.append(call)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="opscope-delivery", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Until there is no work left. It returns at once inside one of the calls."""
        while (thread := self._thread) and thread is not threading.current_thread():
            with self._lock:  # It may not have been started yet.
                pass
            thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._thread = None
                    return
            try:
                self._calls.popleft()()
            except BaseException:
                log.exception("a callback raised")
