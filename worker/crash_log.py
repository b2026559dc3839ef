"""What a worker leaves for its supervisor to read, even if it is killed without warning."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import tempfile

from opscope.broker.shm import memfd

_PROGRESS = struct.Struct(
    "<q??"
)  # The last ticket that was started; whether it has joined; whether it is busy.
_END = struct.Struct("<??i")
_END_AT, _TEXT_AT = 16, 32
_MOST_TEXT = 1 << 16


class CrashLog:
    """An unnamed file, inherited by descriptor. A Python stack that is written to it becomes its `text`."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = _unnamed_file()
            os.write(descriptor, bytes(_TEXT_AT))
        self.descriptor = descriptor
        self._head = mmap.mmap(descriptor, _TEXT_AT)

    def note(self, ticket: int, busy: bool) -> None:
        self._head[: _PROGRESS.size] = _PROGRESS.pack(ticket, True, busy)  # `pack_into` would zero it first.

    def progress(self) -> tuple[int, bool, bool]:
        return _PROGRESS.unpack_from(self._head)

    def note_end(self, exit_code: int, asked: bool) -> None:
        _END.pack_into(self._head, _END_AT, True, asked, exit_code)

    def exit_code(self) -> int | None:
        """Negative for a signal, as in `subprocess`."""
        ended, _, exit_code = _END.unpack_from(self._head, _END_AT)
        return exit_code if ended else None

    def was_stopped(self) -> bool:
        """Whether the worker was still alive when its supervisor asked for its end."""
        return bool(_END.unpack_from(self._head, _END_AT)[1])

    def write(self, text: str) -> None:
        os.write(self.descriptor, text.encode(errors="backslashreplace"))

    def text(self) -> str:
        return os.pread(self.descriptor, _MOST_TEXT, _TEXT_AT).decode(errors="replace")

    def close(self) -> None:
        self._head.close()
        os.close(self.descriptor)


def _unnamed_file() -> int:
    with contextlib.suppress(OSError):
        return memfd.create("crash-log")  # A full disk cannot stop it.
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
