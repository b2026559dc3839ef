"""The parent of a worker's process. However the worker ends, this leaves none of its descendants alive.

A worker cannot do that itself: it may be killed, or stuck in a kernel. So this process is a subreaper: it
adopts the orphans of the worker's jobs. It kills them all when the worker has died or its own standard input
is closed, which happens when the supervisor wants the worker stopped, and when the supervisor dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import sys
from collections.abc import Callable

from opscope.worker.crash_log import CrashLog
from opscope.worker.launch import WorkerConfig, lasting_imports

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main() -> None:
    config = WorkerConfig(**json.loads(sys.argv.pop()))
    adopt_orphans()
    subreaper = os.getpid()
    # This process has no thread, socket or framework yet, so the fork is as clean as a new interpreter.
    if worker := os.fork():
        exit_code, asked = _watch(worker)
        CrashLog(config.crash_log).note_end(exit_code, asked)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
            kill_children()
        if asked:  # Otherwise the supervisor still wants the end of the worker's stderr.
            shutil.rmtree(config.scratch, ignore_errors=True)
        os._exit(0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == subreaper:
        os.setpgid(0, 0)  # A job that signals its own group must not hit the subreaper.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        with lasting_imports():
            from opscope.worker.execution.loop import serve

        os._exit(serve(config))


def adopt_orphans() -> None:
    """Makes this process, not init, the parent of each descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_children(spare: Callable[[int], bool] = lambda pid: False) -> None:
    """Kills and reaps this process's children, and then theirs as it adopts them."""
    import psutil

    unkillable = set()
    while pids := [
        c.pid for c in psutil.Process().children() if c.pid not in unkillable and not spare(c.pid)
    ]:
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:
                unkillable.add(pid)
        for pid in set(pids) - unkillable:
            os.waitpid(pid, 0)


def _watch(worker: int) -> tuple[int, bool]:
    """Gives the worker's exit code, and whether the supervisor asked for its end."""
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker:
            return os.waitstatus_to_exitcode(status), False
        if pid:
            continue
        if 0 in select.select([0, signalled], [], [])[0]:
            os.kill(worker, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]), True
        os.read(signalled, 256)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
