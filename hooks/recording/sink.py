"""Where a recorder's records go: a trace in memory, a stream, an audit or a stopwatch."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from opscope.hooks.ops.record import Record, StoredValue


class LiveCall(NamedTuple):
    """A forward call's real objects. Keeping them past `Sink.add` would keep their memory."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Any]
    """The tensors among the arguments, in the order of the record's entries."""
    outputs: list[Any]
    reference: Callable[..., Any] | None
    """The plain version that was given to `wrap_primitive`."""


class Copy:
    """Elements in memory."""

    __slots__ = ("__weakref__", "_elements", "id")

    def __init__(self, id: str, elements: NDArray[Any]) -> None:
        self.id = id
        self._elements = elements.copy()
        self._elements.flags.writeable = False

    def read(self) -> NDArray[Any]:
        return self._elements


_copies: weakref.WeakValueDictionary[str, Copy] = weakref.WeakValueDictionary()


class Sink(ABC):
    """Its methods run on the thread of the op, and the ops that they call are not recorded."""

    summaries = True
    """Whether entries need their statistics."""
    values = False
    """Whether entries need their `value`: a copy, which later writes to the tensor leave alone."""
    parameter_gradients = False
    """Whether it takes a record of each parameter's gradient before an optimizer's step."""
    waits = False
    """Whether it reads each record's values as it takes the record, and so waits for the device anyway."""
    opens_regions = False
    """Whether it takes a compiled region's eager twin too, between the region's `before` and `add`."""

    @abstractmethod
    def add(self, record: Record, call: LiveCall | None) -> None:
        """Takes a finished record. `call` is None for a backward record."""

    def keep(self, id: str, elements: NDArray[Any]) -> StoredValue:
        """Keeps a tensor's elements for an entry. The array is the tensor's own memory: it is only lent."""
        return _copies.get(id) or _copies.setdefault(id, Copy(id, elements))

    def describe(self, header: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes the trace's header: first before any record, and again whenever it has changed."""

    def before(self, record: Record) -> None:  # noqa: B027
        """The op is about to run. No `add` follows if it turns out to make and change no tensor."""

    def after(self, record: Record) -> None:  # noqa: B027
        """The op has just returned or raised, and its results have not been read yet."""

    def release(self, forward_id: int) -> None:  # noqa: B027
        """A `differentiable` record's graph is gone, so no further backward record can come for it."""

    def note(self, text: str) -> None:  # noqa: B027
        """Something ran differently under capture, or is worth knowing. Each text comes once."""

    def unseen(self, what: str, advice: str) -> None:
        """A region ran that has no records. `advice` says how to get them, if there is a way."""
        self.note(what)
