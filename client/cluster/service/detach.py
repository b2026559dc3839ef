"""Moves a command to the background once it is ready. Until then its errors are the user's to see."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path


def detach(serve: Callable[[Callable[[], None]], int], log_file: Path) -> int:
    """Runs `serve(ready)` in a child process. This one returns when that calls `ready`, or ends."""
    news, tell = os.pipe()
    sys.stdout.flush()
    if child := os.fork():  # There are no threads and no sockets yet.
        os.close(tell)
        return _wait_for(child, news)
    os.close(news)
    os.setsid()

    def ready() -> None:
        sys.stdout.flush()
        with open(os.devnull) as nothing, log_file.open("a") as log:
            for file, number in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(file.fileno(), number)
        os.write(tell, b".")
        os.close(tell)

    try:
        return serve(ready)
    except KeyboardInterrupt:  # The parent has been told, and says so.
        return 128 + signal.SIGINT


def _wait_for(child: int, news: int) -> int:
    try:
        if os.read(news, 1):
            return 0
    except KeyboardInterrupt:
        os.kill(child, signal.SIGTERM)
        os.waitpid(child, 0)
        raise
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status > 0 else 128 + (-status or signal.SIGTERM)
