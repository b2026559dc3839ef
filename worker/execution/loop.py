"""A worker's request loop: join the broker, run one request at a time, and join again if it is lost."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import threading
from collections import deque
from pathlib import Path
from typing import Any

from opscope.broker import payload, protocol
from opscope.broker.logs import log_to
from opscope.broker.shm.segments import Mappings
from opscope.broker.transport.connection import RETRY_SECONDS, Connection, Lost
from opscope.worker.crash_log import CrashLog
from opscope.worker.devices import Device
from opscope.worker.execution.request_io import Channel
from opscope.worker.execution.runner import Runner
from opscope.worker.launch import WorkerConfig

_IDLE_SECONDS = 1.5  # The broker pings more often, so only a lost connection is this quiet.

log = logging.getLogger("opscope.worker")


def serve(orders: WorkerConfig, stop: threading.Event | None = None) -> int:
    """Gives an exit status, if it ends at all. With `stop`, it is on a thread of someone else's process."""
    logbook = CrashLog(orders.logbook)
    if stop is None:
        os.set_inheritable(logbook.descriptor, False)
        faulthandler.enable(logbook.descriptor)
    try:
        runner = Runner(Device(*orders.device), Path(orders.scratch), orders.init, isolated=stop is None)
        if stop is None:
            log_to(runner.log)
        _Worker(orders, runner, logbook, stop or threading.Event()).serve()
    except BaseException as error:
        logbook.write(Runner.describe(error)[2])
        return 1
    return 0


class _Worker:
    def __init__(
        self, orders: WorkerConfig, runner: Runner, logbook: CrashLog, stop: threading.Event
    ) -> None:
        self._orders = orders
        self._runner = runner
        self._logbook = logbook
        self._stop = stop
        self._pid = os.getpid()
        self._used = False
        self._mappings = Mappings()
        self._put_aside: deque[list[Any]] = deque()

    def serve(self) -> None:
        orders = self._orders
        details = {"supervisor": orders.supervisor, "device": orders.device[0], "spawn": orders.spawn}
        while not self._stop.is_set():
            try:
                connection = Connection(
                    orders.address, "worker", {**details, "pid": self._pid, "used": self._used}
                )
            except (Lost, ValueError):  # A restarting broker may have no connection file for a while.
                self._stop.wait(RETRY_SECONDS)
                continue
            if not self._used:
                self._logbook.note(0, busy=False)
            with contextlib.closing(connection), contextlib.suppress(Lost):
                self._serve_on(connection)
            # The next connection may number the clients anew.
            for client in list(self._runner.stored):
                self._forget(client, None)
            self._put_aside.clear()

    def _serve_on(self, connection: Connection) -> None:
        while not self._stop.is_set():
            message = self._put_aside.popleft() if self._put_aside else connection.receive(_IDLE_SECONDS)
            if message and message[0] == protocol.RUN:
                _, ticket, client, id, request = message
                self._run(connection, ticket, client, id, request)
            elif message is None or message[0] == protocol.PING:
                self._mappings.trim()
            elif message[0] == protocol.OFFER:
                connection.send((protocol.ACCEPT, message[1]))
            elif message[0] == protocol.FORGET:
                self._forget(*message[1:])

    def _run(self, connection: Connection, ticket: int, client: int, id: int, request: bytes) -> None:
        self._logbook.note(ticket, busy=True)
        self._used = True
        log.debug("request %d.%d starts on %s", client, id, self._orders.device[0])
        channel = Channel(connection, self._mappings, ticket, client, self._put_aside.append)
        retire = False
        try:
            outcome, form = payload.RETURNED, self._call(channel, client, request)
        except BaseException as error:
            self._end_if_forked(error.code if isinstance(error, SystemExit) else 1)
            longest = payload.inline_limit(connection.limits) // 3
            form = [protocol.shorten(text, longest) for text in self._runner.describe(error)]
            outcome = payload.RAISED
            if retire := self._runner.poisoned():
                log.warning("request %d.%d left %s unusable", client, id, self._orders.device[0])
        try:
            channel.end(outcome, form, retire)
        finally:
            self._logbook.note(ticket, busy=False)
            self._runner.tidy()

    def _call(self, channel: Channel, client: int, request: bytes) -> Any:
        """In a frame of its own, so that the arguments are unreachable once it has returned."""
        header, buffers = channel.arguments(request)
        result = self._runner.run(client, header, buffers, channel)
        self._end_if_forked(0)
        return channel.hand_over_result(result)

    def _end_if_forked(self, status: str | int | None) -> None:
        """A job's forked child may come back here, where it would pass for the worker."""
        if os.getpid() != self._pid:
            os._exit(status if isinstance(status, int) else int(status is not None))

    def _forget(self, client: int, key: int | None) -> None:
        if key is None:
            self._mappings.trim(client)
            self._runner.forget(client)
        else:
            self._runner.stored.get(client, {}).pop(key, None)
