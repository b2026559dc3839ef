"""What a worker leaves for its supervisor to read, even if it is killed without warning."""

from __future__ import annotations

import os
import struct
import sys
import tempfile

_PROGRESS = struct.Struct(
    "<q??"
)  # The last ticket that was started; whether it has joined; whether it is busy.
_END = struct.Struct("<?i")
_END_AT, _TEXT_AT = 16, 32
_MOST_TEXT = 1 << 16


class Logbook:
    """An unnamed file, inherited by descriptor. A Python stack that is written to it becomes its `text`."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = _unnamed_file()
            os.write(descriptor, bytes(_TEXT_AT))
        self.descriptor = descriptor

    def note(self, ticket: int, busy: bool) -> None:
        os.pwrite(self.descriptor, _PROGRESS.pack(ticket, True, busy), 0)

    def progress(self) -> tuple[int, bool, bool]:
        return _PROGRESS.unpack(os.pread(self.descriptor, _PROGRESS.size, 0))

    def note_end(self, exit_code: int) -> None:
        os.pwrite(self.descriptor, _END.pack(True, exit_code), _END_AT)

    def exit_code(self) -> int | None:
        """Negative for a signal, as in `subprocess`."""
        ended, exit_code = _END.unpack(os.pread(self.descriptor, _END.size, _END_AT))
        return exit_code if ended else None

    def write(self, text: str) -> None:
        os.write(self.descriptor, text.encode(errors="backslashreplace"))

    def text(self) -> str:
        return os.pread(self.descriptor, _MOST_TEXT, _TEXT_AT).decode(errors="replace")

    def close(self) -> None:
        os.close(self.descriptor)


def _unnamed_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("opscope-logbook")  # A full disk cannot stop it.
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
