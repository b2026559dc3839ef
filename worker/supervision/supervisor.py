"""The supervisor: it registers a host's devices, and keeps one worker alive on each. It imports no framework.

The broker decides when a worker must stop. The supervisor stops one by itself only if it runs a request of
a connection that has been lost, since nobody could take that result.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass

from opscope.broker import protocol
from opscope.broker.limits import variable
from opscope.broker.transport.connection import RETRY_SECONDS, Connection, Lost
from opscope.worker.crash_log import CrashLog
from opscope.worker.devices import Device
from opscope.worker.launch import WorkerConfig
from opscope.worker.supervision.subreaper import adopt_orphans
from opscope.worker.supervision.worker_process import End, ProcessSpawn, Spawn, ThreadSpawn

_TICK_SECONDS = 0.1
_IDLE_SECONDS = 1.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_LONGEST_RETRY = 1.0
_STOP_SECONDS = 5.0

log = logging.getLogger("opscope.worker")


@dataclass(slots=True)
class _Seat:
    """A device, and the worker that it has or is about to get."""

    device: Device
    spawn: Spawn | None = None
    number: int = 0
    stopped: bool = False
    failed_starts: int = 0
    start_at: float = 0.0
    """When its worker started, or the next one may."""
    overdue: bool = False
    last_ticket: int = 0
    last_end: End | None = None


class Supervisor:
    """With `threads`, for an inproc cluster, workers are threads, and `serve` may run on one too."""

    def __init__(
        self,
        address: str,
        devices: Sequence[Device],
        init: str | None = None,
        host: str | None = None,
        threads: bool = False,
    ) -> None:
        self._address = address
        self._init = init and os.path.abspath(init)
        if self._init:
            open(self._init).close()
        self._host = host or socket.gethostname()
        self._threads = threads
        self._id = os.urandom(16).hex()
        self._seats = {device.name: _Seat(device) for device in devices}
        self._connection: Connection | None = None
        self._joined_at = 0.0
        self._leaving = self._stopping = False

    def serve(self) -> None:
        """Waits for the broker, and joins it again whenever it is lost, until told to leave or stop.

        On SIGTERM it lets the running requests finish. On SIGINT, or a second SIGTERM, it stops at once.
        """
        bell, rope = socket.socketpair()
        rope.setblocking(False)
        if not self._threads:
            adopt_orphans()
            signal.set_wakeup_fd(rope.fileno(), warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.signal(signal.SIGTERM, lambda *_: self.stop() if self._leaving else self.leave())
            signal.signal(signal.SIGINT, lambda *_: self.stop())
        pause, complaint = RETRY_SECONDS / 2, ""
        try:
            while not self._stopping and not self._leaving:
                self._tend()
                try:
                    self._connection = self._join()
                    pause, complaint = RETRY_SECONDS / 2, ""
                    self._serve_on(self._connection, bell)
                except (Lost, ValueError) as error:  # A restarting broker may have no connection file.
                    if str(error) != complaint and pause >= _LONGEST_RETRY:
                        log.warning("%s; still trying", complaint := str(error))
                    self._disconnect()
                    self._tend()
                    time.sleep(pause)
                    pause = min(1.5 * pause, _LONGEST_RETRY)
        finally:
            self._stop_workers()
            self._disconnect()
            if not self._threads:
                signal.set_wakeup_fd(-1)
            bell.close()
            rope.close()

    def leave(self) -> None:
        self._leaving = True

    def stop(self) -> None:
        self._stopping = True

    def _join(self) -> Connection:
        details = {
            "id": self._id,
            "host": self._host,
            "devices": [*self._seats],
            "killable": not self._threads,
        }
        connection = Connection(self._address, "supervisor", details)
        self._joined_at = time.monotonic()
        log.info("joined the broker at %s with %s", connection.endpoint, ", ".join(self._seats))
        return connection

    def _serve_on(self, connection: Connection, bell: socket.socket) -> None:
        for seat in self._seats.values():
            if seat.spawn is None:
                self._report(seat)
        said_leaving = False
        while not self._stopping and (not self._leaving or any(seat.spawn for seat in self._seats.values())):
            if self._leaving and not said_leaving:
                log.info("leaving once the running requests have ended")
                connection.send((protocol.LEAVING,))
                said_leaving = True
            timed = self._threads or not all(seat.spawn for seat in self._seats.values())
            if connection.wait(bell.fileno(), _TICK_SECONDS if timed else _IDLE_SECONDS):
                bell.recv(256)
            message = connection.receive(0)
            if message and message[0] == protocol.STOP:
                _, name, number = message
                if number in (self._seats[name].number, protocol.ANY_SPAWN):
                    self._stop(self._seats[name])
            self._tend()

    def _tend(self) -> None:
        for seat in self._seats.values():
            if seat.spawn is None:
                if not self._leaving and time.monotonic() >= seat.start_at:
                    self._start(seat)
            elif (exit_code := seat.spawn.wait(0)) is not None:
                seat.last_ticket, joined, _ = seat.spawn.logbook.progress()
                # One that joins and then dies by itself, unused, is no better than one that never joins.
                failed = not joined or (not seat.last_ticket and exit_code != -signal.SIGKILL)
                end = seat.spawn.bury(exit_code)
                if seat.overdue:
                    end = end._replace(cause=f"took more seconds than {variable('start_seconds')} allows")
                self._ended(seat, end, failed_start=seat.overdue or (failed and not seat.stopped))
            else:
                self._watch(seat, seat.spawn)

    def _watch(self, seat: _Seat, spawn: Spawn) -> None:
        ticket, joined, busy = spawn.logbook.progress()
        if self._connection and not joined:
            waited = time.monotonic() - max(seat.start_at, self._joined_at)
            seat.overdue = waited > self._connection.limits.start_seconds
        if seat.overdue or (busy and (self._connection is None or ticket < self._connection.first_ticket)):
            self._stop(seat)

    def _start(self, seat: _Seat) -> None:
        seat.number, seat.start_at, seat.overdue = seat.number + 1, time.monotonic(), False
        try:
            with contextlib.ExitStack() as undo:
                scratch = tempfile.mkdtemp(prefix="opscope-worker-")
                undo.callback(os.rmdir, scratch)
                logbook = undo.enter_context(contextlib.closing(CrashLog())).descriptor
                orders = WorkerConfig(
                    self._address, self._id, seat.device, seat.number, self._init, scratch, logbook
                )
                seat.spawn = (ThreadSpawn if self._threads else ProcessSpawn)(orders)
                undo.pop_all()
        except OSError as error:
            self._ended(seat, End(f"could not be started: {error}"), failed_start=True)

    def _stop(self, seat: _Seat) -> None:
        if seat.spawn:
            seat.stopped = True
            seat.spawn.stop()

    def _ended(self, seat: _Seat, end: End, failed_start: bool) -> None:
        seat.failed_starts = seat.failed_starts + 1 if failed_start else 0
        backoff = min(_FIRST_BACKOFF * 2 ** min(seat.failed_starts - 1, 10), _LONGEST_BACKOFF)
        seat.start_at = time.monotonic() + backoff if failed_start else 0.0
        if failed_start or not seat.stopped:
            log.warning("the worker of %s %s%s", seat.device.name, end.cause, " at start" * failed_start)
        seat.spawn, seat.stopped, seat.last_end = None, False, end
        self._report(seat)
        if not failed_start and not self._leaving:
            self._start(seat)

    def _report(self, seat: _Seat) -> None:
        if self._connection and (end := seat.last_end):
            text = protocol.shorten(end.traceback, self._connection.limits.header_bytes // 2)
            details = {**end._asdict(), "traceback": text, "failed_starts": seat.failed_starts}
            self._connection.send((protocol.EXITED, seat.device.name, seat.number, seat.last_ticket, details))

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _stop_workers(self) -> None:
        spawns = [seat.spawn for seat in self._seats.values() if seat.spawn]
        for spawn in spawns:
            spawn.stop()
        if self._threads:
            self._disconnect()  # The broker then dismisses the workers, which wakes them.
        deadline = time.monotonic() + _STOP_SECONDS
        for spawn in spawns:
            if (exit_code := spawn.wait(max(0.01, deadline - time.monotonic()))) is not None:
                spawn.bury(exit_code)
