"""Finds the line of the user's code that made a call."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from types import FrameType

from opscope.hooks.libraries import OWN_FOLDERS

_STANDARD_LIBRARY = (os.path.join(os.path.dirname(os.__file__), ""), "<frozen ")


def is_standard_or_installed(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or _is_installed(file)


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


class SourceLines:
    def __init__(self) -> None:
        self._skipped = OWN_FOLDERS
        self._is_users: dict[str, bool] = {}

    def skip(self, folders: Iterable[str]) -> None:
        self._skipped += tuple(os.path.join(folder, "") for folder in folders)
        self._is_users.clear()

    def is_users(self, file: str) -> bool:
        """Whether it lies outside the frameworks, opscope and the standard library."""
        is_standard = file.startswith(_STANDARD_LIBRARY) and not _is_installed(file)
        return not (is_standard or file.startswith(self._skipped))

    def innermost(self, depth: int) -> tuple[str, int]:
        """From `depth` outward, the first line of the user's."""
        frame: FrameType | None = sys._getframe(depth + 1)
        known = self._is_users
        while frame is not None:
            file = frame.f_code.co_filename
            is_users = known.get(file)
            if is_users is None:
                is_users = known[file] = self.is_users(file)
            if is_users:
                return file, frame.f_lineno or 0
            frame = frame.f_back
        return "", 0
