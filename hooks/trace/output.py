"""The file that a capture grows."""

from __future__ import annotations

import os
from typing import BinaryIO

from opscope.hooks.files import (
    FilePath,
    create_like,
    has_content,
    is_stream,
    naming,
    open_stream,
    partial_name,
)
from opscope.hooks.trace.format import START
from opscope.hooks.trace.trace import Trace

# Linux gives a larger write larger pages, which a virtual machine often has to get back from its host first.
_WRITE_BYTES = 256 << 10


class TraceOutput:
    """Records are on disk as they come, so that a capture that is cut short leaves them.

    Where `target` holds an earlier file, they go to a file beside it, such as `run.partial.opscope`, which
    takes its place only if the capture succeeds and has recorded something.
    """

    def __init__(self, target: FilePath) -> None:
        self._target = os.path.abspath(target)
        self._path: str | None = self._target  # Where the records can be read back, if anywhere.
        self.size = 0
        self._file = self._open()

    def write(self, data: memoryview, records: int) -> None:
        """A `Write` for a `TraceWriter`."""
        with naming(self._target):
            while data:
                written = os.write(self._file.fileno(), data[:_WRITE_BYTES])
                self.size, data = self.size + written, data[written:]

    def finish(self, succeeded: bool) -> Trace | None:
        """The records that were written. None if they went to a pipe, or not even the file's start did."""
        if self._path is None or self.size < START.size:
            self.discard()
            return None
        with naming(self._target, self._path):
            self._file.close()
            trace = Trace.load(self._path)
            if self._path != self._target and not trace:
                self.discard()
                trace.path = None
            elif self._path != self._target and succeeded:
                os.replace(self._path, os.path.realpath(self._target))
                trace = Trace.load(self._target)
        return trace

    def discard(self) -> None:
        self._file.close()
        if self._path:
            os.unlink(os.path.realpath(self._path))

    def _open(self) -> BinaryIO:
        if is_stream(self._target):
            self._path = None
            return open_stream(self._target)
        if not has_content(self._target):
            return open(self._target, "wb")
        self._path = partial_name(os.path.realpath(self._target))
        with naming(self._target, self._path):
            return create_like(self._target, self._path)
