"""Jobs that wait, hang, crash and leave processes behind."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np


def hold(folder):
    Path(folder, f"{os.getpid()}.pid").touch()
    while not Path(folder, "open").exists():
        time.sleep(0.005)
    return os.getpid()


def segfault():
    ctypes.string_at(0)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def exit_abruptly():
    os._exit(7)


def crash_at_first(folder, crashes, array):
    """Changes its argument before each crash."""
    runs = len(os.listdir(folder))
    Path(folder, str(runs)).touch()
    array += 1
    if runs < crashes:
        killed()
    return array


def hold_the_gil(seconds, marker=None):
    if marker:
        Path(marker).touch()
    ctypes.PyDLL(None).sleep(seconds)
    return os.getpid()


def start_children(marker, then_hang):
    """A plain child, one in a session of its own, and a daemon whose parent has gone."""
    pids = [subprocess.Popen(["sleep", "300"], start_new_session=apart).pid for apart in (False, True)]
    daemon = subprocess.check_output(["sh", "-c", "setsid sleep 300 >/dev/null 2>&1 & echo $!"], env={})
    Path(f"{marker}.draft").write_text(" ".join(map(str, [os.getpid(), *pids, int(daemon)])))
    os.rename(f"{marker}.draft", marker)
    if then_hang:
        hold_the_gil(300)


def print_for_ever(marker):
    Path(marker).touch()
    while True:
        print("x" * 10_000)


def poison():
    """Does to the runner what a device-side assert does to CUDA: every later call fails."""
    sys.modules["opscope.worker.execution.runner"].Runner.poisoned = lambda self: True
    raise RuntimeError("device-side assert triggered")


def _current_job():
    frame = sys._getframe()
    while "job" not in frame.f_locals:
        frame = frame.f_back
    return frame.f_locals["job"]


def emit_beside_the_gil(seconds, marker):
    job = _current_job()
    thread = threading.Thread(target=lambda: [job.emit(bytes(100_000)) for _ in range(100)])
    thread.start()
    thread.join(0.6)  # It has run out of credit by then.
    hold_the_gil(seconds)
    thread.join(0.1)
    Path(marker).touch()
    thread.join()
    job.emit(None)


def stream(sizes, then=None, progress=None):
    """Streams a run of equal bytes per size, as a capture streams its file."""
    for number, size in enumerate(sizes):
        _current_job().stream(memoryview(bytes([number % 251]) * size), number)
        if progress:
            Path(progress, str(number)).touch()
    if then:
        globals()[then]()
    return len(sizes)


def stream_again_after_a_crash(sizes, marker, progress):
    if not os.path.exists(marker):
        Path(marker).touch()
        stream(sizes[:7], "killed")
    return stream(sizes, None, progress)


def emit(sizes, then=None):
    """Sends one event per size, as an audit sends verdicts."""
    for number, size in enumerate(sizes):
        _current_job().emit(np.full(size, number % 251, np.uint8))
    if then:
        globals()[then]()
    return len(sizes)
