"""What a job kind is given. A kind is a module of `opscope.worker.jobs` with `run(job) -> result`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opscope.worker.call import Call

SENDING_SECONDS = 0.005
"""An event leaves on another thread, which a crash would end. A job that may crash next waits this long."""


@dataclass(frozen=True, slots=True)
class Job:
    """One request, as the worker runs it."""

    device: str
    """The device's name in the pool, such as `cuda:2`."""
    local_device: str
    """Its name in this process: `cpu`, or `cuda:0` whichever card it is."""
    settings: Mapping[str, Any]
    """The kind's own settings, as the client's `Request` gave them."""
    load: Callable[[], Call]
    """Imports the user's code, which may run some of it, and places the arguments."""
    emit: Callable[[Any], None]
    """Sends a value to the request's `on_event`, ahead of the result.

    The value is copied or sent before this returns. Any thread may call it, and it blocks while the
    client is behind.
    """
    stream: Callable[[memoryview, int], None]
    """As `emit`, for raw bytes and a count of the kind's own, which go to the request's `on_stream`.

    It costs one copy and no wait. The bytes may reach the client only after a later call, which may be an
    empty one, or when the request ends.
    """
    init: str | None = None
    """The file that this worker ran before its first request."""
    kept: dict[str, Any] = field(default_factory=dict)
    """What this client's earlier jobs have left in this process. It is freed when the client leaves."""
