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
from opscope.worker.supervision.worker_process import WorkerExit, WorkerHandle, WorkerProcess, WorkerThread

_TICK_SECONDS = 0.1
_IDLE_SECONDS = 1.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_LONGEST_RETRY = 1.0
_STOP_SECONDS = 5.0

log = logging.getLogger("opscope.worker")


@dataclass(slots=True)
class _Slot:
    """A device, and the worker that it has or is about to get."""

    device: Device
    worker: WorkerHandle | None = None
    spawn: int = 0
    """Counts the device's workers."""
    stopped: bool = False
    failed_starts: int = 0
    start_at: float = 0.0
    """When its worker started, or the next one may."""
    overdue: bool = False
    last_ticket: int = 0
    last_end: WorkerExit | None = None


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
        self._slots = {device.name: _Slot(device) for device in devices}
        self._connection: Connection | None = None
        self._joined_at = 0.0
        self._leaving = self._stopping = False

    def serve(self) -> None:
        """Waits for the broker, and joins it again whenever it is lost, until told to leave or stop.

        On SIGTERM it lets the running requests finish. On SIGINT, or a second SIGTERM, it stops at once.
        """
        wake_r, wake_w = socket.socketpair()
        wake_w.setblocking(False)
        if not self._threads:
            adopt_orphans()
            signal.set_wakeup_fd(wake_w.fileno(), warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.signal(signal.SIGTERM, lambda *_: self.stop() if self._leaving else self.leave())
            signal.signal(signal.SIGINT, lambda *_: self.stop())
        pause, complaint = RETRY_SECONDS / 2, ""
        try:
            while not self._stopping and not self._leaving:
                self._check_workers()
                try:
                    self._connection = self._join()
                    pause, complaint = RETRY_SECONDS / 2, ""
                    self._serve_on(self._connection, wake_r)
                except (Lost, ValueError) as error:  # A restarting broker may have no connection file.
                    if str(error) != complaint and pause >= _LONGEST_RETRY:
                        log.warning("%s; still trying", complaint := str(error))
                    self._disconnect()
                    self._check_workers()
                    time.sleep(pause)
                    pause = min(1.5 * pause, _LONGEST_RETRY)
        finally:
            self._stop_workers()
            self._disconnect()
            if not self._threads:
                signal.set_wakeup_fd(-1)
            wake_r.close()
            wake_w.close()

    def leave(self) -> None:
        self._leaving = True

    def stop(self) -> None:
        self._stopping = True

    def _join(self) -> Connection:
        details = {
            "id": self._id,
            "host": self._host,
            "devices": [*self._slots],
            "killable": not self._threads,
        }
        connection = Connection(self._address, "supervisor", details)
        self._joined_at = time.monotonic()
        log.info("joined the broker at %s with %s", connection.endpoint, ", ".join(self._slots))
        return connection

    def _serve_on(self, connection: Connection, wake_r: socket.socket) -> None:
        for slot in self._slots.values():
            if slot.worker is None:
                self._report(slot)
        said_leaving = False
        while not self._stopping and (not self._leaving or any(slot.worker for slot in self._slots.values())):
            if self._leaving and not said_leaving:
                log.info("leaving once the running requests have ended")
                connection.send((protocol.LEAVING,))
                said_leaving = True
            timed = self._threads or not all(slot.worker for slot in self._slots.values())
            if connection.wait(wake_r.fileno(), _TICK_SECONDS if timed else _IDLE_SECONDS):
                wake_r.recv(256)
            message = connection.receive(0)
            if message and message[0] == protocol.STOP:
                _, name, spawn = message
                if spawn in (self._slots[name].spawn, protocol.ANY_SPAWN):
                    self._stop(self._slots[name])
            self._check_workers()

    def _check_workers(self) -> None:
        for slot in self._slots.values():
            if slot.worker is None:
                if not self._leaving and time.monotonic() >= slot.start_at:
                    self._start(slot)
            elif (exit_code := slot.worker.wait(0)) is not None:
                slot.last_ticket, joined, _ = slot.worker.crash_log.progress()
                # One that joins and then dies by itself, unused, is no better than one that never joins.
                failed = not joined or (not slot.last_ticket and exit_code != -signal.SIGKILL)
                end = slot.worker.reap(exit_code)
                if slot.overdue:
                    end = end._replace(cause=f"took more seconds than {variable('start_seconds')} allows")
                self._ended(slot, end, failed_start=slot.overdue or (failed and not slot.stopped))
            else:
                self._watch(slot, slot.worker)

    def _watch(self, slot: _Slot, worker: WorkerHandle) -> None:
        ticket, joined, busy = worker.crash_log.progress()
        if self._connection and not joined:
            waited = time.monotonic() - max(slot.start_at, self._joined_at)
            slot.overdue = waited > self._connection.limits.start_seconds
        if slot.overdue or (busy and (self._connection is None or ticket < self._connection.first_ticket)):
            self._stop(slot)

    def _start(self, slot: _Slot) -> None:
        slot.spawn, slot.start_at, slot.overdue = slot.spawn + 1, time.monotonic(), False
        try:
            with contextlib.ExitStack() as undo:
                scratch = tempfile.mkdtemp(prefix="opscope-worker-")
                undo.callback(os.rmdir, scratch)
                crash_log = undo.enter_context(contextlib.closing(CrashLog())).descriptor
                config = WorkerConfig(
                    self._address, self._id, slot.device, slot.spawn, self._init, scratch, crash_log
                )
                slot.worker = (WorkerThread if self._threads else WorkerProcess)(config)
                undo.pop_all()
        except OSError as error:
            self._ended(slot, WorkerExit(f"could not be started: {error}"), failed_start=True)

    def _stop(self, slot: _Slot) -> None:
        if slot.worker:
            slot.stopped = True
            slot.worker.stop()

    def _ended(self, slot: _Slot, end: WorkerExit, failed_start: bool) -> None:
        slot.failed_starts = slot.failed_starts + 1 if failed_start else 0
        backoff = min(_FIRST_BACKOFF * 2 ** min(slot.failed_starts - 1, 10), _LONGEST_BACKOFF)
        slot.start_at = time.monotonic() + backoff if failed_start else 0.0
        if failed_start or (not slot.stopped and (end.signal or end.exit_code)):
            when = " at start" if failed_start else ""
            log.warning("the worker of %s %s%s", slot.device.name, end.cause, when)
        slot.worker, slot.stopped, slot.last_end = None, False, end
        self._report(slot)
        if not failed_start and not self._leaving:
            self._start(slot)

    def _report(self, slot: _Slot) -> None:
        if self._connection and (end := slot.last_end):
            text = protocol.shorten(end.traceback, self._connection.limits.header_bytes // 2)
            details = {**end._asdict(), "traceback": text, "failed_starts": slot.failed_starts}
            self._connection.send((protocol.EXITED, slot.device.name, slot.spawn, slot.last_ticket, details))

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _stop_workers(self) -> None:
        workers = [slot.worker for slot in self._slots.values() if slot.worker]
        for worker in workers:
            worker.stop()
        if self._threads:
            self._disconnect()  # The broker then dismisses the workers, which wakes them.
        deadline = time.monotonic() + _STOP_SECONDS
        for worker in workers:
            if (exit_code := worker.wait(max(0.01, deadline - time.monotonic()))) is not None:
                worker.reap(exit_code)
