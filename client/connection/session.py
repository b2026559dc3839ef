"""A client's connection, and the requests that are under way on it.

    submit ──► posted calls ──► I/O thread ◄──► broker        futures, events and large payloads
    run ───────────────────────────────────◄──► broker        when nothing else is under way

Whoever holds `_turn` may use the connection. The I/O thread holds it while any request is pending. A blocking
call takes it otherwise, which saves two hops between threads, and hands its request over to the I/O thread
unless the very next message is its answer.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import select
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgpack

from opscope.broker import protocol
from opscope.broker.shm.segments import Pool
from opscope.broker.transport.connection import RETRY_SECONDS, Connection, Lost, Rejected, connect_client
from opscope.client.connection.mailbox import Mailbox
from opscope.client.connection.pending_request import Exchange, error_of
from opscope.client.connection.serial_executor import Serial
from opscope.client.errors import BrokerLost, OpscopeError, Refused
from opscope.client.future import RequestFuture
from opscope.client.request import Options, Request
from opscope.client.shipping.packing import Packer
from opscope.client.shipping.snapshot import Reference, Snapshot

_DIRECT_SECONDS = 0.005  # Past this, the hop between threads no longer matters.
_IDLE_SECONDS = 1.0
_REJOIN_SECONDS = 7.0
_ATTEMPT_SECONDS = 2.0
_BATCH = 64
_MOST_SHARED_PUTS = 24

log = logging.getLogger("opscope.client")


class Session:
    def __init__(self, address: str, on_close: Callable[[], None]) -> None:
        try:
            self._connection: Connection | None = connect_client(address)
        except (Lost, Rejected) as error:
            raise _public(error) from None
        except ValueError as error:
            raise Refused(str(error)) from None
        self.address = address
        self.limits, self.local = self._connection.limits, self._connection.local
        self.pool = Pool()
        self.deliveries: weakref.WeakSet[Serial] = weakref.WeakSet()
        self._on_close = on_close
        self._packer = Packer()
        self._pid = os.getpid()
        self._ids = itertools.count(1)
        self._pending: dict[int, Exchange] = {}
        self._questions: dict[int, Future[dict[str, Any]]] = {}
        self._stored: set[int] = set()
        self._mailbox = Mailbox()
        self._post = self._mailbox.post
        self._callbacks = Serial()
        self._turn = threading.RLock()  # Unlike a Lock, it knows whether this thread holds it.
        self._admission = threading.RLock()  # Nothing is added to `_pending` once `_closing` is set.
        self._closing = False
        self._give_up_at: dict[int, float] = {}  # For the requests that wait for a lost broker.
        self._thread = threading.Thread(target=self._serve, name="opscope-client", daemon=True)
        self._thread.start()

    # For any thread.

    def submit(self, request: Request, options: Options) -> RequestFuture:
        exchange = self._prepare(request, options)
        try:
            self._hand_over(exchange, partial(self._send, exchange))
        except KeyboardInterrupt:
            self.cancel(exchange.id)
            raise
        return exchange.future

    def run(self, request: Request, options: Options) -> Any:
        exchange = self._prepare(request, options)
        try:
            answer = self._run_directly(exchange)
            if answer is not None:
                return exchange.outcome(answer)
            return exchange.future.result()
        except KeyboardInterrupt:
            with contextlib.suppress(RuntimeError):  # It may have struck just as the turn was taken.
                self._turn.release()
            self.cancel(exchange.id)
            raise

    def put(self, value: object) -> Reference:
        self._check_open()
        packed = self._packer.pack_value(value)
        shared = self.local and len(self._stored) < _MOST_SHARED_PUTS
        snapshot = Snapshot(packed, self.limits, self.pool, shared, private=True)
        reference = Reference(snapshot, packed, self, lambda key: self._post(partial(self._release, key)))
        self._stored.add(reference.key)
        return reference

    def status(self) -> dict[str, Any]:
        id, answer = next(self._ids), Future[dict[str, Any]]()
        with self._admission:
            self._check_open()
            self._questions[id] = answer
        self._post(partial(self._say, (protocol.STATUS, id)))
        return answer.result()

    def cancel(self, id: int) -> None:
        self._post(partial(self._cancel, id))

    def tell(self, id: int, note: tuple[Any, ...], data: Any = None) -> None:
        """Sends a note to the worker that runs a request."""
        self._post(partial(self._say, (protocol.PASS, id, msgpack.packb(note)), data))

    def futures(self) -> list[RequestFuture]:
        return [exchange.future for exchange in list(self._pending.values())]

    def close(self, wait: bool) -> None:
        """Takes no more requests, and leaves the broker when the pending ones have ended."""
        if os.getpid() != self._pid:
            return
        with self._admission:
            self._closing = True
        self._post(lambda: None)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()
            for serial in (*self.deliveries, self._callbacks):
                serial.wait()

    def _check_open(self) -> None:
        if self._closing:
            raise RuntimeError("cannot send requests after the client has been shut down")
        if os.getpid() != self._pid:
            raise RuntimeError("a Client does not survive a fork; make a new one in this process")

    def _prepare(self, request: Request, options: Options) -> Exchange:
        self._check_open()
        return Exchange(self, next(self._ids), request, self._packer.pack(request), options)

    def _hand_over(self, exchange: Exchange, step: Callable[[], object], first: bool = False) -> None:
        """Makes a request the I/O thread's, which takes `step` next."""
        exchange.future = RequestFuture(partial(self.cancel, exchange.id), self._call_back)
        with self._admission:
            self._check_open()
            self._pending[exchange.id] = exchange
        self._post(step, first)

    def _run_directly(self, exchange: Exchange) -> bytes | None:
        """The answer, or None if the request has become the I/O thread's."""
        if self._pending or exchange.needs or not self._turn.acquire(True, _DIRECT_SECONDS):
            self._hand_over(exchange, partial(self._send, exchange))
            return None
        try:
            if (connection := self._connection) is None:
                self._hand_over(exchange, partial(self._send, exchange))
                return None
            connection.send(exchange.submission)
            exchange.sent = True
            message = connection.receive(_DIRECT_SECONDS)
            if message and message[0] == protocol.DONE and message[1] == exchange.id:
                answer: bytes = message[3]
                return answer
            self._hand_over(exchange, partial(self._handle, message), first=True)
        except (Lost, Rejected) as error:
            self._hand_over(exchange, partial(self._lose, error), first=True)
        finally:
            self._turn.release()
        return None

    def _call_back(self, call: Callable[[], object]) -> None:
        if threading.current_thread() is self._thread:
            self._callbacks.add(call)
        else:
            call()

    # For the I/O thread.

    def _serve(self) -> None:
        try:
            while not self._closing or self._pending or self._questions:
                self._mailbox.sleep(_wait_for, _IDLE_SECONDS)
                with self._turn:
                    self._work()
                self.pool.trim()
        finally:
            with self._turn, self._admission:
                self._closing = True
                self._fail_all(Lost("the client's connection has ended"))
                self._disconnect()
            self.pool.trim(everything=True)
            self._on_close()

    def _work(self) -> None:
        """Until nothing is under way."""
        mailbox = self._mailbox
        while True:
            try:
                mailbox.run_some()
                more = self._read() if self._connection else bool(mailbox.calls) or self._rejoin()
                if more or mailbox.calls:
                    continue
                if not self._pending and not self._questions:
                    return
                if self._connection:
                    mailbox.sleep(self._connection.wait, _IDLE_SECONDS)
                    self.pool.trim()
            except (Lost, Rejected) as error:
                self._lose(error)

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
        if kind == protocol.STATUS and id in self._questions:
            self._questions.pop(id).set_result(fields[0])
        if (exchange := self._pending.get(id)) is None:
            return
        try:
            if kind == protocol.PASS:
                exchange.hear(msgpack.unpackb(fields[0]), fields[1])
                return
            if fields[0]:
                exchange.started(fields[0])
            if kind == protocol.DONE:
                self._end(exchange).finish(fields[1])
            elif kind == protocol.FAILED and fields[1] == "crashed" and exchange.may_retry(crashed=True):
                self._post(partial(self._send, exchange))
            elif kind == protocol.FAILED:
                self._end(exchange).fail(error_of(*fields[1:]))
        except Exception as error:  # A worker's nonsense, or a lack of memory, costs only this request.
            exchange.fail(error)
            self._post(partial(self._say, (protocol.CANCEL, id)))
            self._end(exchange)

    def _send(self, exchange: Exchange) -> None:
        if self._connection and not exchange.sent and not exchange.future.done():
            self._connection.send(exchange.submission)
            exchange.sent = True

    def _say(self, message: tuple[Any, ...], data: Any = None) -> None:
        if self._connection:
            self._connection.send(message, data)

    def _cancel(self, id: int) -> None:
        if exchange := self._pending.get(id):
            self._end(exchange)
        self._say((protocol.CANCEL, id))

    def _release(self, key: int) -> None:
        self._stored.discard(key)
        self._say((protocol.RELEASE, key))

    def _end(self, exchange: Exchange) -> Exchange:
        self._pending.pop(exchange.id, None)
        for key in exchange.needs:
            if key not in self._stored:  # It was released meanwhile, and may have been fetched since.
                self._post(partial(self._release, key))
        return exchange

    def _lose(self, error: Lost | Rejected) -> None:
        log.info("%s", error)
        self._disconnect()
        if isinstance(error, Rejected):
            self._fail_all(error)
        for exchange in list(self._pending.values()):
            if exchange.sent and not exchange.may_retry(crashed=False):
                self._end(exchange).fail(BrokerLost(f"{error}. The request may or may not have run"))

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _rejoin(self) -> bool:
        """Makes one attempt to connect, if anything waits for that."""
        waiting = [*self._pending, *self._questions]
        if not waiting:
            return False
        give_up_at = time.monotonic() + _REJOIN_SECONDS
        self._give_up_at = {id: self._give_up_at.get(id, give_up_at) for id in waiting}
        try:
            self._connection = connect_client(self.address, _ATTEMPT_SECONDS)
        except (Lost, ValueError) as error:
            for id, moment in self._give_up_at.items():
                if time.monotonic() >= moment:
                    self._fail(id, error)
            time.sleep(RETRY_SECONDS)
            return False
        self.limits, self._give_up_at = self._connection.limits, {}
        for exchange in list(self._pending.values()):
            self._send(exchange)
        for id in list(self._questions):
            self._say((protocol.STATUS, id))
        return True

    def _fail_all(self, error: Exception) -> None:
        for id in [*self._pending, *self._questions]:
            self._fail(id, error)

    def _fail(self, id: int, error: Exception) -> None:
        if id in self._questions:
            self._questions.pop(id).set_exception(_public(error))
        else:
            self._end(self._pending[id]).fail(_public(error))


def _wait_for(descriptor: int, timeout: float) -> bool:
    poller = select.poll()  # Unlike `select`, it takes descriptors past 1,023.
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def _public(error: Exception) -> OpscopeError:
    return Refused(str(error)) if isinstance(error, Rejected) else BrokerLost(str(error))
