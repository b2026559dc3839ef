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
from opscope.worker.execution.handover import Unusable
from opscope.worker.execution.rendezvous import Rendezvous
from opscope.worker.execution.request_io import RequestIO
from opscope.worker.execution.runner import Runner
from opscope.worker.launch import WorkerConfig

_IDLE_SECONDS = 1.5  # The broker pings more often, so only a lost connection is this quiet.

log = logging.getLogger("opscope.worker")


def serve(config: WorkerConfig, stop: threading.Event | None = None) -> int:
    """Gives an exit status, if it ends at all. With `stop`, it is on a thread of someone else's process."""
    crash_log = CrashLog(config.crash_log)
    if stop is None:
        os.set_inheritable(crash_log.descriptor, False)
        faulthandler.enable(crash_log.descriptor)
    try:
        runner = Runner(Device(*config.device), Path(config.scratch), config.init, isolated=stop is None)
        if stop is None:
            log_to(runner.log)
        _Worker(config, runner, crash_log, stop or threading.Event()).serve()
    except Unusable as error:  # The broker places a request that has not been started again.
        log.info("the worker of %s makes way for a new one: a job has left %s", config.device[0], error)
    except BaseException as error:
        crash_log.write(Runner.describe(error)[2])
        return 1
    return 0


class _Worker:
    def __init__(
        self, config: WorkerConfig, runner: Runner, crash_log: CrashLog, stop: threading.Event
    ) -> None:
        self._config = config
        self._runner = runner
        self._crash_log = crash_log
        self._stop = stop
        self._pid = os.getpid()
        self._used = False
        self._mappings = Mappings()
        self._deferred: deque[list[Any]] = deque()
        self._rendezvous: Rendezvous | None = None

    def serve(self) -> None:
        config = self._config
        details = {"supervisor": config.supervisor, "device": config.device[0], "spawn": config.spawn}
        while not self._stop.is_set():
            try:
                connection = Connection(
                    config.address, "worker", {**details, "pid": self._pid, "used": self._used}
                )
            except (Lost, ValueError):  # A restarting broker may have no connection file for a while.
                self._stop.wait(RETRY_SECONDS)
                continue
            if not self._used:
                self._crash_log.note(0, busy=False)
            with contextlib.closing(connection), contextlib.suppress(Lost):
                self._serve_on(connection)
            # The next connection may number the clients anew.
            for client in list(self._runner.stored):
                self._forget(client, None)
            self._deferred.clear()

    def _serve_on(self, connection: Connection) -> None:
        while not self._stop.is_set():
            message = self._deferred.popleft() if self._deferred else connection.receive(_IDLE_SECONDS)
            if message and message[0] == protocol.RUN:
                _, ticket, client, id, request = message
                self._run(connection, ticket, client, id, request)
            elif message is None or message[0] == protocol.PING:
                self._mappings.trim()
            elif message[0] == protocol.OFFER:
                connection.send((protocol.ACCEPT, message[1]))
            elif message[0] == protocol.FORGET:
                self._forget(*message[1:])
            elif message[0] == protocol.ENLIST:
                self._enlist(connection, *message[1:])
            elif message[0] == protocol.MEET and self._rendezvous:
                self._rendezvous.address, self._rendezvous.port = message[2:]

    def _enlist(self, connection: Connection, ticket: int, client: int, rank: int, hosts: list[str]) -> None:
        self._leave_gang()
        # Now, while the loss of this worker only puts the gang back in the queue.
        self._runner.switch_to(client)
        self._rendezvous = rendezvous = Rendezvous(ticket, rank, hosts, connection.endpoint)
        connection.send((protocol.ENLISTED, ticket, rendezvous.address, rendezvous.port))

    def _leave_gang(self) -> bool:
        """Says whether the gang has left this process unfit for another request."""
        rendezvous, self._rendezvous = self._rendezvous, None
        if rendezvous:
            rendezvous.close()
        return rendezvous is not None and rendezvous.used

    def _run(self, connection: Connection, ticket: int, client: int, id: int, request: bytes) -> None:
        self._runner.switch_to(client)
        self._crash_log.note(ticket, busy=True)
        self._used = True
        log.debug("request %d.%d starts on %s", client, id, self._config.device[0])
        request_io = RequestIO(connection, self._mappings, ticket, client, self._deferred.append)
        if self._rendezvous and self._rendezvous.ticket != ticket:  # That gang never started.
            self._leave_gang()
        retire = False
        try:
            outcome, form = payload.RETURNED, self._call(request_io, client, request)
        except BaseException as error:
            self._end_if_forked(error.code if isinstance(error, SystemExit) else 1)
            longest = payload.inline_limit(connection.limits) // 3
            form = [protocol.shorten(text, longest) for text in self._runner.describe(error)]
            outcome = payload.RAISED
            if retire := self._runner.poisoned():
                log.warning("request %d.%d left %s unusable", client, id, self._config.device[0])
        try:
            request_io.end(outcome, form, self._leave_gang() or retire)
        finally:
            self._crash_log.note(ticket, busy=False)
            self._runner.tidy()

    def _call(self, request_io: RequestIO, client: int, request: bytes) -> Any:
        """In a frame of its own, so that the arguments are unreachable once it has returned."""
        header, buffers = request_io.arguments(request)
        if (rendezvous := self._rendezvous) is None:
            result = self._runner.run(client, header, buffers, request_io)
            self._end_if_forked(0)
        else:
            with rendezvous.joined():
                variables = rendezvous.variables(self._config.device[1])
                result = self._runner.run(client, header, buffers, request_io, variables)
                self._end_if_forked(0)
            if rendezvous.rank == 0:
                request_io.outlast_other_ranks()
        return request_io.hand_over_result(result)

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
