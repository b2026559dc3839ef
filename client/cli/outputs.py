"""The files that a command writes: checked before the work, and each written even if another fails."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from opscope.client.errors import UsageError
from opscope.hooks.files import check_writable, is_stream


def output_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Refuses a path that cannot be written, or that would overwrite one of `inputs`. Makes its folder."""
    taken = {os.path.realpath(os.path.expanduser(path)) for path in inputs if path}
    for path in filter(None, outputs):
        if is_stream(path):
            continue
        if os.path.realpath(path) in taken:
            raise UsageError(f"{path} is named twice, and an output would overwrite it; choose another file")
        if path.suffix == ".py":
            raise UsageError(f"{path} is a Python file, and an output would overwrite it; choose another")
        if path.is_dir():
            raise UsageError(f"{path} is a folder ({os.strerror(errno.EISDIR)}); give the name of a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        check_writable(path)
        taken.add(os.path.realpath(path))


def check_repro_folder(folder: Path | None, flag: str = "--repro") -> None:
    """The folder itself is made only when there is a repro to put in it."""
    if folder is None:
        return
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise UsageError(f"{flag} takes a folder, and {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise UsageError(f"{flag} {folder} can't be written; choose another folder")


class FailedWrites:
    """Holds each output's error back until all the outputs have been tried."""

    def __init__(self) -> None:
        self._errors: dict[str, None] = {}

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.add(error)

    def add(self, error: OSError) -> None:
        self._errors[f"{error.filename}: {error.strerror}"] = None

    @property
    def message(self) -> str:
        """Empty if every output was written."""
        return f"could not write {'; '.join(self._errors)}" if self._errors else ""

    def check(self) -> None:
        if self._errors:
            raise OSError(self.message)
