"""Notices when work is handed to another thread, where no capture can see it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from opscope.hooks.libraries import OWN_FOLDERS
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.source_line import is_standard_or_installed

_listeners: list[Callable[[str, str], None]] = []


@contextmanager
def watch(listener: Callable[[str, str], None]) -> Iterator[None]:
    """Calls `listener` on the thread that hands work on, with the taker's name and the file that asks."""
    _listeners.append(listener)
    try:
        with _START, _SUBMIT:
            yield
    finally:
        _listeners.remove(listener)


def _telling(hand_on: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hand_on)
    def tell(taker: Any, /, *args: Any, **kwargs: Any) -> Any:
        file = sys._getframe(1).f_code.co_filename
        # A library's daemons draw progress bars and feed queues.
        is_chore = getattr(taker, "daemon", False) and is_standard_or_installed(file)
        if not is_chore and not file.startswith(OWN_FOLDERS):
            for listener in _listeners[:]:
                listener(getattr(taker, "name", type(taker).__name__), file)
        return hand_on(taker, *args, **kwargs)

    return tell


_START = Patch(threading.Thread, "start", _telling)
_SUBMIT = Patch(ThreadPoolExecutor, "submit", _telling)
