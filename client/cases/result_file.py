"""A file of results that takes each as it arrives, and is whole however the run ends."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from opscope.client.cases.formats import Format
from opscope.client.cases.result import Result


class ResultFile:
    def __init__(self, path: Path, format: Format, earlier: Sequence[Result]) -> None:
        self._path, self._format = path, format
        self._grows = path.is_file() or not path.exists()  # A pipe takes the final text only.
        self._empty = not earlier
        self._tail = _bytes(format.tail(None))
        if self._grows or path.is_dir():
            self._write(earlier, None)

    def add(self, result: Result) -> None:
        if self._grows:
            entry = self._format.separator * (not self._empty) + self._format.entry(result)
            with self._path.open("r+b") as file:
                file.seek(-len(self._tail), os.SEEK_END)
                file.write(_bytes(entry) + self._tail)
            self._empty = False

    def finish(self, results: Sequence[Result]) -> None:
        self._write(results, results)

    def _write(self, results: Sequence[Result], final: Sequence[Result] | None) -> None:
        entries = self._format.separator.join(map(self._format.entry, results))
        data = _bytes(self._format.head(final) + entries + self._format.tail(final))
        if not self._path.is_file() or self._path.is_symlink():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(data)
            return
        # The results that it holds must outlive a write that fails.
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        try:
            draft.write_bytes(data)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
