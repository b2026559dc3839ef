"""Forwards what a job prints.

Python's streams hand over each line at once. C code and child processes write to descriptors 1 and 2,
which lead to files that are read a few times a second. A pipe would not do: it would fill, and hang a
kernel that prints while it holds the GIL, and its last lines would be lost in a crash.
"""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Printed = Callable[[int, str], None]

_NAMES = {1: "stdout", 2: "stderr"}
_POLL_SECONDS = 0.2
_CHUNK = 1 << 16
_TAIL_BYTES = 2000


def stderr_tail(scratch: Path) -> str:
    """The end of what a worker that has died wrote to its stderr during its last request."""
    try:
        with (scratch / _NAMES[2]).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace").strip()
    except FileNotFoundError:
        return ""


class _Buffer(io.BufferedWriter):
    def close(self) -> None:
        """The next request needs it too."""


class _Stream(io.RawIOBase):
    """One of the two streams."""

    def __init__(self, number: int, scratch: Path, lock: threading.RLock) -> None:
        self.name = f"<{_NAMES[number]}>"
        self.printed: Printed | None = None
        self.original = os.dup(number)
        self._number = number
        self._lock = lock
        self._pid = os.getpid()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._file = os.open(scratch / _NAMES[number], os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._read = 0
        os.dup2(self._file, number)
        self.text = self._open_text()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._number

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A forked child, which must not use the worker's socket.
            return os.write(self._number, data)
        with self._lock:
            self.drain()
            chunk = bytes(data[:_CHUNK])
            self._forward(chunk)
        return len(chunk)

    def drain(self) -> None:
        """Forwards what has reached the file, but not what a busy writer adds meanwhile."""
        size = os.lseek(self._file, 0, os.SEEK_END)
        if size < self._read:  # Someone opened /dev/stdout for writing.
            self._read = 0
        while self._read < size and (chunk := os.pread(self._file, _CHUNK, self._read)):
            self._read += len(chunk)
            self._forward(chunk)

    def finish(self) -> None:
        try:
            try:
                self.text.flush()
            except ValueError:  # The job has detached it, to wrap the buffer in another encoding.
                self.text = self._open_text()
            if os.lseek(self._file, 0, os.SEEK_END):
                with self._lock:
                    self.drain()
        finally:
            with self._lock:
                self.printed = None
                if self._read:
                    os.ftruncate(self._file, 0)
                    self._read = 0

    def _open_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(_Buffer(self), "utf-8", "backslashreplace", line_buffering=True)

    def _forward(self, data: bytes) -> None:
        if self.printed is None:
            os.write(self.original, data)
        elif text := self._decoder.decode(data):
            self.printed(self._number, text)


class OutputCapture:
    """Takes over this process's stdout and stderr. Between requests they lead where they did before."""

    def __init__(self, scratch: Path) -> None:
        self._lock = threading.RLock()
        self._out, self._error = _Stream(1, scratch, self._lock), _Stream(2, scratch, self._lock)
        _unbuffer_c_stdout()
        self.log = open(self._error.original, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
        sys.stdout = sys.__stdout__ = self._out.text  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = self._error.text  # type: ignore[misc]
        threading.Thread(target=self._poll, name="opscope-output", daemon=True).start()

    def begin(self, printed: Printed) -> None:
        self._out.printed = self._error.printed = printed
        sys.stdout, sys.stderr = self._out.text, self._error.text

    def end(self) -> None:
        """Returns once everything printed so far has been forwarded."""
        try:
            self._out.finish()
        finally:
            self._error.finish()

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            # If the client has gone, the request ends by itself, and the next one needs this thread.
            with self._lock, contextlib.suppress(BaseException):
                self._out.drain()
                self._error.drain()


def _unbuffer_c_stdout() -> None:
    libc = ctypes.CDLL(None)
    stream = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    libc.setbuf(stream, None)
