"""Where a recorder's records go: a trace in memory, a stream, an audit or a stopwatch."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from opscope.hooks.frameworks.distributed import Parameter
from opscope.hooks.ops.record import Record, StoredValue, TensorEntry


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


class ModelCall(NamedTuple):
    """A call of a module that runs inside no other."""

    model: Any
    path: str
    type_name: str
    step: int
    file: str
    line: int
    parameters: Iterable[Parameter]
    read: Callable[[Any], TensorEntry]
    """Gives an entry for a tensor as it is now, for as long as the recorder runs."""


class RankListener(Protocol):
    def model_called(self, call: ModelCall) -> None: ...

    def redistributed(self, before: TensorEntry, after: TensorEntry) -> None:
        """The op that is running has exchanged one of its distributed tensors for another."""

    def updating(self, gradients: Iterable[tuple[Any, Any]]) -> None:
        """An optimizer is about to use these parameters' gradients."""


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
    borrows = False
    """Without `values`: whether an entry copies its tensor, as it is then, when its `value` is first read.

    Until then the entry keeps the tensor alive. An input that the op may change must be read in `before`.
    """
    parameter_gradients = False
    """Whether it takes a record of each parameter's gradient before an optimizer's step."""
    rank_listener: RankListener | None = None
    """With one, the collectives inside other ops are recorded too, and each says which ranks it joins."""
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

    def bypassed(self, op: str) -> None:
        """A call of `op` runs on the host's reference. Each op comes once, recorded or not."""
        self.note(f"{op} was bypassed: it ran on the host, and not on the device")

    def reference_for(self, record: Record) -> Callable[..., Any] | None:
        """The plain version that the user has given of the record's op."""
        return None

    def unseen(self, what: str, advice: str) -> None:
        """A region ran that has no records. `advice` says how to get them, if there is a way."""
        self.note(what)
