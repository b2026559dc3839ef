"""Says which process runs the user's cluster. The kernel lets go of the lock however that process ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from opscope.broker.transport.address import home
from opscope.hooks.files import naming

_LONGEST_LINE = 1024


class Owner(NamedTuple):
    host: str
    pid: int


@contextlib.contextmanager
def hold() -> Iterator[None]:
    with _open() as file:
        if not _take(file):
            raise ValueError(
                f"a cluster is already running from {home()}; stop it with `opscope down`, "
                "or set OPSCOPE_HOME to run another beside it"
            )
        file.truncate(0)
        with naming(_path()):
            os.write(file.fileno(), f"{socket.gethostname()} {os.getpid()}\n".encode())
        try:
            yield
        finally:
            file.truncate(0)


def has_been_held() -> bool:
    return os.path.exists(_path())


def owner() -> Owner | None:
    with _open() as file:
        if _take(file):
            return None
        file.seek(0)
        words = file.read(_LONGEST_LINE).split()
    return Owner(words[0], int(words[1])) if len(words) == 2 and words[1].isdecimal() else None


def _path() -> Path:
    return home() / "cluster.lock"


def _open() -> TextIO:
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    return _path().open("a+", encoding="utf-8", errors="replace")


def _take(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
