"""A file of results that takes each as it arrives, and is whole however the run ends."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Generic

from opscope.client.cases.formats import Format, R
from opscope.hooks.files import is_stream, replacing


class ResultFile(Generic[R]):
    """It appends through its own descriptor, so it never writes into the file of another run."""

    def __init__(self, path: Path, format: Format[R]) -> None:
        self.path, self._format = path, format
        self._tail = _bytes(format.tail(None))
        self._descriptor: int | None = None
        self._end = 0  # Of the last entry.
        self._separator = ""

    def begin(self, earlier: Sequence[R]) -> None:
        """Replaces what the file held. If it cannot, `finish` tries again and says why."""
        if is_stream(self.path):  # A pipe takes the final text only.
            return
        data = self._text(earlier, None)
        try:
            with replacing(self.path) as file:
                file.write(data)
                self._descriptor = os.dup(file.fileno())
        except OSError:
            self._stop_growing()
        self._end = len(data) - len(self._tail)
        self._separator = self._format.separator if earlier else ""

    def add(self, result: R) -> None:
        """On a full disk the file keeps the results that it has, and takes no more."""
        if self._descriptor is None:
            return
        entry = _bytes(self._separator + self._format.entry(result))
        with contextlib.suppress(OSError):
            if os.pwrite(self._descriptor, entry + self._tail, self._end) == len(entry) + len(self._tail):
                self._end, self._separator = self._end + len(entry), self._format.separator
                return
        with contextlib.suppress(OSError):  # It had room for these bytes before.
            os.ftruncate(self._descriptor, self._end + len(self._tail))
            os.pwrite(self._descriptor, self._tail, self._end)
        self._stop_growing()

    def finish(self, results: Sequence[R], *, complete: bool) -> None:
        self._stop_growing()
        with replacing(self.path) as file:
            file.write(self._text(results, results if complete else None))

    def _stop_growing(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _text(self, results: Sequence[R], final: Sequence[R] | None) -> bytes:
        entries = self._format.separator.join(map(self._format.entry, results))
        return _bytes(self._format.head(final) + entries + self._format.tail(final))


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
