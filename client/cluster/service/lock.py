"""Says which process runs the user's cluster. The kernel lets go of the lock however that process ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from opscope.broker.transport.address import home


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
        print(socket.gethostname(), os.getpid(), file=file, flush=True)
        try:
            yield
        finally:
            file.truncate(0)


def owner() -> Owner | None:
    with _open() as file:
        if _take(file):
            return None
        file.seek(0)
        words = file.read().split()
    return Owner(words[0], int(words[1])) if words else None


def _open() -> TextIO:
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    return (home() / "cluster.lock").open("a+", encoding="utf-8")


def _take(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
