"""The use of a client's connection: sending, reading, and joining a lost broker again.

    submit ──► posted calls ──► I/O thread ◄──► broker        futures, events and large payloads
    run ───────────────────────────────────◄──► broker        when nothing else is under way

Whoever holds `_connection_lock` may use the connection. The I/O thread holds it while any request is pending.
A blocking call takes it otherwise, which saves two hops between threads, and leaves its request to the I/O
thread unless the very next message is its answer.

A signal's handler may raise, or use the client, between any two steps of a caller's thread. So such a thread
holds no other lock that the I/O thread needs, and `withdraw` cleans up after a request at any stage.
"""

from __future__ import annotations

import logging
import math
import os
import select
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

from opscope.broker import protocol
from opscope.broker.shm.segments import Pool
from opscope.broker.transport.connection import RETRY_SECONDS, Connection, Lost, Rejected, connect_client
from opscope.client.connection.mailbox import Mailbox
from opscope.client.connection.pending_request import PendingRequest, error_of
from opscope.client.connection.serial_executor import SerialExecutor
from opscope.client.errors import BrokerLost, OpscopeError, Refused
from opscope.client.future import RequestFuture

_DIRECT_SECONDS = 0.005  # Past this, the hop between threads no longer matters.
_IDLE_SECONDS = 1.0
_REJOIN_SECONDS = 7.0
_ATTEMPT_SECONDS = 2.0
_BATCH = 64

log = logging.getLogger("opscope.client")


class IoLoop:
    def __init__(self, address: str, on_close: Callable[[], None]) -> None:
        try:
            self._connection: Connection | None = connect_client(address)
        except (Lost, Rejected) as error:
            raise _public(error) from None
        except ValueError as error:
            raise Refused(str(error)) from None
        self.limits, self.local = self._connection.limits, self._connection.local
        self.pool = Pool()
        self.pending: dict[int, PendingRequest] = {}
        self.stored: set[int] = set()
        """The keys of the values that have been `put`, and not released."""
        self.deliveries: weakref.WeakSet[SerialExecutor] = weakref.WeakSet()
        self._address = address
        self._on_close = on_close
        self._pid = os.getpid()
        self._questions: dict[int, RequestFuture] = {}
        self._mailbox = Mailbox()
        self._post = self._mailbox.post
        self._callbacks = SerialExecutor()
        self._connection_lock: Any = threading.RLock()  # Unlike a Lock, it knows which thread holds it.
        self._closing = False
        self._give_up_at: dict[int, float] = {}  # For the requests that wait for a lost broker.
        self._thread = threading.Thread(target=self._serve, name="opscope-client", daemon=True)
        self._thread.start()

    # For any thread.

    def start(self, request: PendingRequest) -> None:
        self._admit(self.pending, request.id, request)
        self._post(partial(self._send, request))

    def start_directly(self, request: PendingRequest) -> bytes | None:
        """Gives the answer if it comes at once. Otherwise the request's future will have the outcome."""
        if self.pending or request.needs:
            self.start(request)
            return None
        try:
            # Another thread's request may have become pending while this one waited for the lock.
            if self._connection_lock.acquire(True, _DIRECT_SECONDS) and not self.pending:
                self._admit(self.pending, request.id, request)
                return self._ask(request)
        finally:
            try:  # noqa: SIM105  # A signal's handler could run inside `suppress`, ahead of the release.
                self._connection_lock.release()
            except RuntimeError:  # It was not taken.
                pass
        self.start(request)
        return None

    def ask_status(self, id: int, answer: RequestFuture) -> None:
        self._admit(self._questions, id, answer)
        self._post(partial(self._say, (protocol.STATUS, id)))

    def withdraw(self, id: int) -> None:
        self._post(partial(self._withdraw, id))

    def is_pending(self, id: int) -> bool:
        return id in self.pending

    def release(self, key: int) -> None:
        self._post(partial(self._release, key))

    def tell(self, id: int, note: tuple[Any, ...], data: Any = None) -> None:
        """Sends a note to the worker that runs a request."""
        self._post(partial(self._say, (protocol.PASS, id, msgpack.packb(note)), data))

    def call_back(self, call: Callable[[], object]) -> None:
        if threading.current_thread() is self._thread:
            self._callbacks.add(call)
        else:
            call()

    def prepare_to_wait(self, predicate: Callable[[], bool], timeout: float | None) -> float | None:
        """Gives how long the calling thread may wait for the I/O thread to make `predicate` true."""
        self.check_process()
        if not self._connection_lock._is_owned():
            return timeout
        # A finalizer has interrupted the I/O thread, or a signal's handler a blocking call. The handler can
        # do the I/O thread's work.
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while threading.current_thread() is not self._thread and not predicate():
            self._step(lambda: time.sleep(_DIRECT_SECONDS))
            if time.monotonic() >= deadline:
                break
        return 0

    def close(self, wait: bool) -> None:
        """Takes no more requests, and leaves the broker when the pending ones have ended."""
        if os.getpid() != self._pid:
            return
        self._closing = True
        self._post(self._send_all)  # This may be a signal's handler, which has interrupted `start`.
        if wait and not self._connection_lock._is_owned() and threading.current_thread() is not self._thread:
            self._thread.join()
            for executor in (*self.deliveries, self._callbacks):
                executor.wait()

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("a Client does not survive a fork; make a new one in this process")

    def check_open(self) -> None:
        self.check_process()
        if self._closing:
            raise RuntimeError("cannot send requests after the client has been shut down")

    def _admit(self, table: dict[int, Any], id: int, entry: object) -> None:
        """In this order, the I/O thread either sees the entry before it ends, or the caller is refused."""
        table[id] = entry
        if self._closing:
            table.pop(id, None)
            self.check_open()

    # For the thread that holds the connection.

    def _ask(self, request: PendingRequest) -> bytes | None:
        try:
            self._send(request)
            message = self._connection.receive(_DIRECT_SECONDS) if self._connection else None
        except (Lost, Rejected) as error:
            self._post(partial(self._lose, error), first=True)
            return None
        if message and message[0] == protocol.DONE and message[1] == request.id:
            answer: bytes = message[3]
            self._end(request)
            return answer
        self._post(partial(self._handle, message), first=True)
        return None

    def _serve(self) -> None:
        try:
            while not self._closing or self.pending or self._questions:
                self._mailbox.sleep(_wait_for, _IDLE_SECONDS)
                with self._connection_lock:
                    self._step(self._sleep)
                    while self.pending or self._questions or self._mailbox.calls:
                        self._step(self._sleep)
                self.pool.trim()
        finally:
            with self._connection_lock:
                self._closing = True
                self._fail_all(Lost("the client's connection has ended"))
                self._disconnect()
            self.pool.trim(everything=True)
            self._on_close()

    def _step(self, sleep: Callable[[], object]) -> None:
        try:
            self._mailbox.run_some()
            more = self._read() if self._connection else bool(self._mailbox.calls) or self._rejoin()
            if not more and not self._mailbox.calls and (self.pending or self._questions):
                sleep()
        except (Lost, Rejected) as error:
            self._lose(error)

    def _sleep(self) -> None:
        if self._connection:
            self._mailbox.sleep(self._connection.wait, _IDLE_SECONDS)
            self.pool.trim()

    def _read(self) -> bool:
        """Handles what has arrived, and says whether there may be more."""
        assert self._connection
        for _ in range(_BATCH):
            if (message := self._connection.receive(0)) is None:
                return False
            self._handle(message)
        return True

    def _handle(self, message: list[Any] | None) -> None:
        if message is None or message[0] == protocol.PING:
            return
        kind, id, *fields = message
        if kind == protocol.STATUS and (question := self._questions.pop(id, None)):
            question.settle(result=fields[0])
        if (request := self.pending.get(id)) is None:
            return
        if request.withdrawn:
            if kind == protocol.CANCEL:
                self._end(request)
            return
        try:
            if kind == protocol.PASS:
                request.hear(msgpack.unpackb(fields[0]), fields[1])
                return
            if fields[0]:
                request.started(fields[0])
            if kind == protocol.DONE:
                self._end(request).finish(fields[1])
            elif kind == protocol.FAILED and fields[1] == "crashed" and request.may_retry(crashed=True):
                self._post(partial(self._send, request))
            elif kind == protocol.FAILED:
                self._end(request).fail(error_of(*fields[1:]))
        except Exception as error:  # A worker's nonsense, or a lack of memory, costs only this request.
            self._post(partial(self._say, (protocol.CANCEL, id)))
            self._end(request).fail(error)

    def _send(self, request: PendingRequest) -> None:
        if self._connection and not request.sent and not request.withdrawn and request.id in self.pending:
            if request.submission:
                self._connection.send(request.submission)
            request.sent = True

    def _send_all(self) -> None:
        for request in list(self.pending.values()):
            self._send(request)

    def _say(self, message: tuple[Any, ...], data: Any = None) -> None:
        if self._connection:
            self._connection.send(message, data)

    def _withdraw(self, id: int) -> None:
        """The request stays pending until the broker says that it can no longer start."""
        self._questions.pop(id, None)
        if (request := self.pending.get(id)) and not request.withdrawn:
            request.withdrawn = True
            if self._connection:  # Even if it is not marked as sent: its caller may have been interrupted.
                self._connection.send((protocol.CANCEL, id))
            else:
                self._end(request)

    def _release(self, key: int) -> None:
        self.stored.discard(key)
        self._say((protocol.RELEASE, key))

    def _end(self, request: PendingRequest) -> PendingRequest:
        self.pending.pop(request.id, None)
        request.leave_cluster()
        for key in request.needs:
            if key not in self.stored:  # It was released meanwhile, and may have been fetched since.
                self.release(key)
        return request

    def _lose(self, error: Lost | Rejected) -> None:
        log.info("%s", error)
        self._disconnect()
        if isinstance(error, Rejected):
            self._fail_all(error)
        for request in list(self.pending.values()):
            if request.withdrawn or (request.sent and not request.may_retry(crashed=False)):
                self._end(request).fail(BrokerLost(f"{error}. The request may or may not have run"))

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _rejoin(self) -> bool:
        """Makes one attempt to connect, if anything waits for that."""
        waiting = [*self.pending, *self._questions]
        if not waiting:
            return False
        give_up_at = time.monotonic() + _REJOIN_SECONDS
        self._give_up_at = {id: self._give_up_at.get(id, give_up_at) for id in waiting}
        try:
            self._connection = connect_client(self._address, _ATTEMPT_SECONDS)
        except (Lost, ValueError) as error:
            for id, moment in self._give_up_at.items():
                if time.monotonic() >= moment:
                    self._fail(id, error)
            time.sleep(RETRY_SECONDS)
            return False
        self.limits, self._give_up_at = self._connection.limits, {}
        self._post(self._send_all)  # After the withdrawals that came meanwhile.
        for id in list(self._questions):
            self._say((protocol.STATUS, id))
        return True

    def _fail_all(self, error: Exception) -> None:
        for id in [*self.pending, *self._questions]:
            self._fail(id, error)

    def _fail(self, id: int, error: Exception) -> None:
        if question := self._questions.pop(id, None):
            question.settle(error=_public(error))
        elif request := self.pending.get(id):
            self._end(request).fail(_public(error))


def _wait_for(descriptor: int, timeout: float) -> bool:
    poller = select.poll()  # Unlike `select`, it takes descriptors past 1,023.
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def _public(error: Exception) -> OpscopeError:
    return Refused(str(error)) if isinstance(error, Rejected) else BrokerLost(str(error))
