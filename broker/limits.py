"""What a broker allows. Each limit is set by an environment variable of the broker's process."""

from __future__ import annotations

import os
from typing import NamedTuple

_LEAST_HEADER_BYTES = 4096


class Limits(NamedTuple):
    header_bytes: int = 1 << 20
    """One message's msgpack frame."""
    request_bytes: int = 16 << 30
    """One request's code and arguments; also one result, event or `put`."""
    queued_requests: int = 250_000
    queued_bytes: int = 32 << 30
    """The sizes of all waiting requests. The large ones wait in their clients' memory."""
    held_bytes: int = 1 << 30
    """The part of those that waits in the broker's own memory."""
    stall_seconds: int = 30
    """How long a worker waits for a client that has stopped reading or sending."""
    start_seconds: int = 600
    """How long a new worker may take, with its init file, before that start counts as failed."""

    @classmethod
    def from_environment(cls) -> Limits:
        values = {}
        for name in cls._fields:
            if (value := os.environ.get(variable(name))) is not None:
                least = _LEAST_HEADER_BYTES if name == "header_bytes" else 1
                if not value.strip().isdecimal() or not least <= int(value) < 1 << 62:
                    raise ValueError(f"{variable(name)} is {value!r}; make it a whole number from {least} up")
                values[name] = int(value)
        return cls(**values)

    def describe(self, name: str) -> str:
        return f"the limit of {getattr(self, name):,} ({variable(name)} on the broker)"


def variable(name: str) -> str:
    return f"OPSCOPE_MAX_{name.upper()}"
