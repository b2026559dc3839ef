"""The future of one request."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from opscope.client.condition import SignalSafeCondition


class RequestInfo(NamedTuple):
    """Where a request ran, and for how long."""

    device: str
    host: str
    pid: int
    queued: float
    """Seconds that it waited in the broker."""
    ran: float
    """Seconds that it held the device."""


class FutureOwner(Protocol):
    """What a future needs of its client's I/O loop."""

    def withdraw(self, id: int) -> None: ...

    def is_pending(self, id: int) -> bool: ...

    def call_back(self, call: Callable[[], object]) -> None: ...

    def prepare_to_wait(self, predicate: Callable[[], bool], timeout: float | None) -> float | None: ...


class RequestFuture(Future[Any]):
    """A `concurrent.futures.Future` whose `cancel()` also stops a request that has started.

    An exception that interrupts `result` or `exception`, such as Ctrl-C, cancels the request. Their own
    `timeout` does not. Callbacks never run on the thread that reads the connection, so they may use the
    client freely.
    """

    info: RequestInfo | None = None
    """Set before the future is done, if the request reached a device."""
    ranks: tuple[RequestInfo | None, ...] = ()
    """Under `nproc`, the same for each rank."""

    _condition: SignalSafeCondition  # type: ignore[assignment]
    _started = _cancel_announced = False

    def __init__(self, id: int, owner: FutureOwner) -> None:
        super().__init__()
        self._condition = SignalSafeCondition()
        self._id = id
        self._owner = owner

    def running(self) -> bool:
        return self._started and not self.done()

    def cancel(self) -> bool:
        """Withdraws the request, and waits until it is out of the queue and off its device.

        False if it has already ended.
        """
        return self.withdraw() and self._wait(lambda: not self._owner.is_pending(self._id), None)

    def result(self, timeout: float | None = None) -> Any:
        if not self._wait(self.done, timeout):
            raise futures.TimeoutError
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._wait(self.done, timeout):
            raise futures.TimeoutError
        return super().exception()

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        super().add_done_callback(lambda future: self._owner.call_back(lambda: fn(future)))

    # The rest is for opscope's own use.

    def withdraw(self) -> bool:
        """As `cancel`, without the wait."""
        try:
            return self._set_cancelled()
        finally:
            self._owner.withdraw(self._id)

    def start(self, info: RequestInfo) -> None:
        self.info, self._started = info, True

    def settle(self, result: Any = None, error: BaseException | None = None) -> None:
        with contextlib.suppress(futures.InvalidStateError):  # It has just been cancelled.
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)

    def leave_cluster(self, cancelled: bool) -> None:
        """Wakes those who wait for the request to be no longer pending."""
        if cancelled:
            self._set_cancelled()
        self._condition.notify_all()

    def _set_cancelled(self) -> bool:
        if not super().cancel():
            return False
        with self._condition:
            if not self._cancel_announced:
                self._cancel_announced = True
                self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
        return True

    def _wait(self, predicate: Callable[[], bool], timeout: float | None) -> bool:
        try:
            if predicate():
                return True
            return self._condition.wait_for(predicate, self._owner.prepare_to_wait(predicate, timeout))
        except BaseException:
            self.withdraw()
            raise
