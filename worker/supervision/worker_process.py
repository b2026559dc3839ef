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
from opscope.worker.execution.output_capture import stderr_tail
from opscope.worker.launch import WorkerConfig, python_command
from opscope.worker.supervision.subreaper import kill_children

_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


class WorkerExit(NamedTuple):
    """How a worker ended. `cause` completes the words "the worker"."""

    cause: str
    traceback: str = ""
    signal: str = ""
    exit_code: int = 0


class WorkerHandle(ABC):
    def __init__(self, config: WorkerConfig) -> None:
        self.crash_log = CrashLog(config.crash_log)
        self._scratch = Path(config.scratch)

    @abstractmethod
    def stop(self) -> None:
        """Does not wait."""

    @abstractmethod
    def wait(self, timeout: float) -> int | None:
        """The exit code, negative for a signal. None while anything of the worker is alive."""

    def reap(self, exit_code: int) -> WorkerExit:
        """Frees what the dead worker had, and says how it ended."""
        told, stopped = (
            [_users_stack(self.crash_log.text()), stderr_tail(self._scratch)],
            self.crash_log.was_stopped(),
        )
        self.crash_log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        traceback = "\n\n".join(filter(None, (text.strip() for text in told)))
        if exit_code >= 0:
            return WorkerExit(f"exited with status {exit_code}", traceback, exit_code=exit_code)
        name = _SIGNAL_NAMES.get(-exit_code, f"signal {-exit_code}")
        if stopped and name == "SIGKILL":
            return WorkerExit("was stopped, having lost its connection,", traceback, signal=name)
        hint = " (which the kernel sends when memory runs out)" if name == "SIGKILL" else ""
        return WorkerExit(f"was killed by {name}{hint}", traceback, signal=name)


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


class WorkerProcess(WorkerHandle):
    _subreapers: ClassVar[set[int]] = set()
    """The pids of all that this process has started and not yet reaped."""

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        self._subreaper = subprocess.Popen(
            [*python_command("opscope.worker.supervision.subreaper"), json.dumps(config._asdict())],
            stdin=subprocess.PIPE,
            env={**os.environ, **Device(*config.device).environment},
            pass_fds=[config.crash_log],
            start_new_session=True,
        )
        self._subreapers.add(self._subreaper.pid)

    def stop(self) -> None:
        assert self._subreaper.stdin
        self._subreaper.stdin.close()

    def wait(self, timeout: float) -> int | None:
        try:
            own_code = self._subreaper.wait(timeout) if timeout else self._subreaper.poll()
        except subprocess.TimeoutExpired:
            return None
        if own_code is None:
            return None
        self.stop()
        self._subreapers.discard(self._subreaper.pid)
        if own_code:  # The subreaper itself was killed, so its children have come to the supervisor.
            kill_children(spare=lambda pid: pid in self._subreapers or os.getsid(pid) == os.getsid(0))
        worker_code = self.crash_log.exit_code()
        return own_code if worker_code is None else worker_code


class WorkerThread(WorkerHandle):
    """For an inproc cluster. It stops only between requests."""

    def __init__(self, config: WorkerConfig) -> None:
        from opscope.worker.execution.loop import serve

        super().__init__(config)
        self._stop = threading.Event()
        self._codes: list[int] = []
        self._thread = threading.Thread(
            target=lambda: self._codes.append(serve(config, self._stop)), name="opscope-worker", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def wait(self, timeout: float) -> int | None:
        self._thread.join(timeout)
        return self._codes[0] if self._codes else None
