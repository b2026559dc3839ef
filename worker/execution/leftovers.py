"""Finds the threads and the processes that jobs have left running."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from types import FrameType

import psutil

from opscope.hooks.frameworks.registry import FRAMEWORKS
from opscope.hooks.libraries import is_library

# What Python and opscope start once and use for every request. A framework's own run a file of its package.
_SERVICES = ("multiprocessing.resource_tracker", "opscope.hooks.auditing.reference")


class Leftovers:
    """Those that run when it is made, such as an init file's, are no job's."""

    def __init__(self) -> None:
        self._threads = set(threading.enumerate())
        self._pids = set(psutil.pids())

    def find(self) -> str | None:
        lasting = {thread.ident for thread in self._threads if thread.is_alive()}
        if any(id not in lasting and _is_a_jobs(frame) for id, frame in sys._current_frames().items()):
            return "a running thread"
        known, self._pids = self._pids, set(psutil.pids())
        for pid in self._pids - known:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process = psutil.Process(pid)
                # An orphan has gone to this process's parent, the subreaper.
                if process.ppid() in (os.getpid(), os.getppid()) and _is_left_running(process):
                    return f"a running process ({process.name()})"
        return None


def _is_a_jobs(top: FrameType) -> bool:
    """An installed package may keep a thread, as tqdm does, and an idle thread of a pool does nothing."""
    frames = [frame for frame, _ in traceback.walk_stack(top)]
    if not all(is_library(frame.f_code.co_filename) for frame in frames):
        return True
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    is_idle = (top.f_globals.get("__name__"), top.f_code.co_name) == ("concurrent.futures.thread", "_worker")
    return packages <= sys.stdlib_module_names and not is_idle


def _is_left_running(process: psutil.Process) -> bool:
    if process.status() == psutil.STATUS_ZOMBIE:
        return False
    files = (getattr(sys.modules.get(name), "__file__", None) for name in FRAMEWORKS)
    folders = tuple(os.path.join(os.path.dirname(file), "") for file in files if file)
    return not any(
        word.startswith(folders) or any(service in word for service in _SERVICES)
        for word in process.cmdline()
    )
