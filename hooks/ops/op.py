"""An op, as an adapter describes it to the recorder."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

COMPILED = "compiled"
"""The name and the kind of the op that stands for a whole compiled graph."""
TRACED_FUNCTION = "autograd_function"
"""The name of a hand-written forward and backward that were traced into a graph."""


class Site(NamedTuple):
    """Where a graph's node was traced from. An empty file stands for the line that is running the graph."""

    file: str
    line: int
    module: str
    module_type: str


@dataclass(frozen=True, slots=True)
class Op:
    """What is the same for every call of a function. Make it once, and keep it."""

    name: str
    function: str
    """The qualified name by which another process finds the function."""
    framework: str | None
    """None for a callable that takes after its tensors."""
    kind: str = "builtin"
    """As `Record.kind`. A `builtin` call that makes and changes no tensor leaves no record."""
    writes: Callable[[tuple[Any, ...], dict[str, Any]], Iterable[Any]] | None = None
    """Given a call's args and kwargs, the tensors that it changes. A `custom` op's are found by looking."""
    reference: Callable[..., Any] | None = None
    may_write: bool = False
    """Whether to look for changes to its inputs, as for a `custom` op."""
    shows_inside: bool = False
    """Whether the ops that it calls are recorded as well."""
    views: bool = False
    """Whether an output in an input's memory is that memory untouched, so that one reading serves both."""
    bypassed: bool = False
    """Whether this call runs on the host's reference."""
