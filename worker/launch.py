"""How opscope starts a process of its own, and what it tells a new worker."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple


class WorkerConfig(NamedTuple):
    address: str
    supervisor: str
    device: tuple[Any, ...]
    """The fields of a `Device`."""
    spawn: int
    init: str | None
    scratch: str
    crash_log: int


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """For a new process's imports. They make little garbage, and looking for it is a tenth of their time."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def python_command(module: str, function: str = "main") -> list[str]:
    """Calls the function in a new interpreter. Not `-m`: the user's `random.py` must not shadow Python's."""
    call = f"from {module} import {function}; {function}()"
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {call}"]
