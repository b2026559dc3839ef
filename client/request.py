"""What a job kind asks of a client."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Script:
    """A target that runs the file at `path` unchanged as `__main__`, with `argv` as its arguments.

    With `module=True`, `path` is the name of a module or a package, which runs as under `python -m`.
    """

    path: str
    argv: Sequence[str] = ()
    module: bool = False


Target = Callable[..., Any] | str | Script
"""A callable, a dotted name, `package.module:function`, `file.py:function` or a script."""


class RequestOptions(NamedTuple):
    selector: str = ""
    timeout: float = float("inf")
    retries: int = 0
    fresh: bool = False
    nproc: int | None = None


@dataclass(slots=True)  # Frozen, it would take several times as long to make.
class Request:
    kind: str
    """The module of `opscope.worker.jobs` that runs it."""
    target: Target | None
    """None for a kind that runs no code of the user's."""
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    on_event: Callable[[Any], None] | None = None
    """Given each value that the job emits, in order, and all of them before the future is done.

    If it raises, the request is cancelled and its future fails with that exception.
    """
    on_stream: Callable[[memoryview, int], None] | None = None
    """As `on_event`, for the bytes that the job streams, and its count. It may not keep the bytes."""
    on_retry: Callable[[], None] | None = None
    """Called before the events of a rerun, so that those of the lost run can be dropped."""
