"""The future of one request."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple


class RequestInfo(NamedTuple):
    """Where a request ran, and for how long."""

    device: str
    host: str
    pid: int
    queued: float
    """Seconds that it waited in the broker."""
    ran: float
    """Seconds that it held the device."""


class RequestFuture(Future[Any]):
    """A `concurrent.futures.Future` whose `cancel()` also stops a request that has started.

    Callbacks never run on the thread that reads the connection, so they may use the client freely.
    """

    info: RequestInfo | None = None
    """Set before the future is done, if the request reached a device."""

    _started = False
    _withdrawn = False

    def __init__(
        self, withdraw: Callable[[], None], call_back: Callable[[Callable[[], object]], None]
    ) -> None:
        super().__init__()
        self._withdraw = withdraw
        self._call_back = call_back

    def running(self) -> bool:
        return self._started and not self.done()

    def cancel(self) -> bool:
        """Withdraws the request, and frees its device if it has one. False if it has already ended."""
        if not super().cancel():
            return False
        with self._condition:
            first, self._withdrawn = not self._withdrawn, True
        if first:
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
            self._withdraw()
        return True

    def result(self, timeout: float | None = None) -> Any:
        """Ctrl-C while this waits cancels the request."""
        try:
            return super().result(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        super().add_done_callback(lambda future: self._call_back(lambda: fn(future)))
