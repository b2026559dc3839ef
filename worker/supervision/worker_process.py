"""One run of a worker, from its start to its death, as its supervisor sees it."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from opscope.worker.crash_log import CrashLog
from opscope.worker.devices import Device
from opscope.worker.execution.output_capture import last_words
from opscope.worker.launch import WorkerConfig, python_command
from opscope.worker.supervision.subreaper import kill_children

_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


class End(NamedTuple):
    """How a worker ended. `cause` completes the words "the worker"."""

    cause: str
    traceback: str = ""
    signal: str = ""
    exit_code: int = 0


class Spawn(ABC):
    def __init__(self, orders: WorkerConfig) -> None:
        self.logbook = CrashLog(orders.logbook)
        self._scratch = Path(orders.scratch)

    @abstractmethod
    def stop(self) -> None:
        """Does not wait."""

    @abstractmethod
    def wait(self, timeout: float) -> int | None:
        """The exit code, negative for a signal. None while anything of the worker is alive."""

    def bury(self, exit_code: int) -> End:
        """Frees what the dead worker had, and says how it ended."""
        told, stopped = (
            [_users_stack(self.logbook.text()), last_words(self._scratch)],
            self.logbook.was_stopped(),
        )
        self.logbook.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        traceback = "\n\n".join(filter(None, (text.strip() for text in told)))
        if exit_code >= 0:
            return End(f"exited with status {exit_code}", traceback, exit_code=exit_code)
        name = _SIGNAL_NAMES.get(-exit_code, f"signal {-exit_code}")
        if stopped and name == "SIGKILL":
            return End("was stopped, having lost its connection,", traceback, signal=name)
        hint = " (which the kernel sends when memory runs out)" if name == "SIGKILL" else ""
        return End(f"was killed by {name}{hint}", traceback, signal=name)


def _users_stack(dump: str) -> str:
    """faulthandler's text without idle threads and the request loop's frames. Other text stays as it is."""
    if not dump.startswith("Fatal Python error"):
        return dump
    title, *blocks = dump.strip().split("\n\n")
    # A crash on a thread that Python does not know has no current thread.
    threads = [b for b in blocks if b.startswith("Current thread")] or [b for b in blocks if "File" in b]
    ours = (f'  File "{Path(__file__).parents[1]}{os.sep}', '  File "<string>", line 1 in <module>')
    lines = "\n\n".join([title, *threads]).splitlines()
    return "\n".join(line for line in lines if not line.startswith(ours))


class ProcessSpawn(Spawn):
    _keepers: ClassVar[set[int]] = set()
    """The pids of all that this process has started and not yet reaped."""

    def __init__(self, orders: WorkerConfig) -> None:
        super().__init__(orders)
        self._keeper = subprocess.Popen(
            [*python_command("opscope.worker.supervision.subreaper"), json.dumps(orders._asdict())],
            stdin=subprocess.PIPE,
            env={**os.environ, **Device(*orders.device).environment},
            pass_fds=[orders.logbook],
            start_new_session=True,
        )
        self._keepers.add(self._keeper.pid)

    def stop(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()

    def wait(self, timeout: float) -> int | None:
        try:
            own_code = self._keeper.wait(timeout) if timeout else self._keeper.poll()
        except subprocess.TimeoutExpired:
            return None
        if own_code is None:
            return None
        self.stop()
        self._keepers.discard(self._keeper.pid)
        if own_code:  # The keeper itself was killed, so what it kept has come to the supervisor.
            kill_children(spare=lambda pid: pid in self._keepers or os.getsid(pid) == os.getsid(0))
        worker_code = self.logbook.exit_code()
        return own_code if worker_code is None else worker_code


class ThreadSpawn(Spawn):
    """For an inproc cluster. It stops only between requests."""

    def __init__(self, orders: WorkerConfig) -> None:
        from opscope.worker.execution.loop import serve

        super().__init__(orders)
        self._stop = threading.Event()
        self._codes: list[int] = []
        self._thread = threading.Thread(
            target=lambda: self._codes.append(serve(orders, self._stop)), name="opscope-worker", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def wait(self, timeout: float) -> int | None:
        self._thread.join(timeout)
        return self._codes[0] if self._codes else None
