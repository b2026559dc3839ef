"""Turns the gradients of one forward call into its backward record."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opscope.hooks.frameworks.reader import TensorReader
from opscope.hooks.ops.arguments import TensorSlot, leaves
from opscope.hooks.ops.op import COMPILED, Op
from opscope.hooks.ops.record import BACKWARD, CallDescription, Record
from opscope.hooks.recording.emitter import Emitter
from opscope.hooks.recording.entries import ReadCache
from opscope.hooks.recording.provenance import Producer

BYPASSED = "an output was changed in place through another view"


class Backward:
    """Each pass calls `start`, `take_output` for each output, then `finish`, all inside `emitter.run_hidden`.

    It holds none of the forward call's entries, which would keep their values as long as the graph lives.
    """

    _record: Record

    def __init__(
        self,
        emitter: Emitter,
        reader: TensorReader,
        op: Op,
        forward: Record,
        description: CallDescription,
        inputs: list[Producer],
        outputs: list[Producer],
    ) -> None:
        self.emitter = emitter
        self.repeats: Mapping[int, int] = forward.repeats
        """The repeated inputs whose shares can't be told apart."""
        self.reads_early = op.kind != "builtin" or emitter.sink_watches
        """Whether to take the outputs' gradients before the op's backward runs, which may change them."""
        self._reader = reader
        self._inputs, self._outputs = inputs, outputs
        self._forward_id, self._op, self._number = forward.id, op, forward.number
        self._description = description

    def release_when_freed(self) -> None:
        """Has the sink told when this is gone, after which no more backward records can come."""
        self._release = _Release(self.emitter, self._forward_id)

    @property
    def hides_inside(self) -> bool:
        return self._op.kind in ("custom", COMPILED) and not self._op.shows_inside

    @property
    def by_position(self) -> bool:
        """Whether the call was of a single function, and its tensors were in the order of its parameters."""
        has_named_tensor = TensorSlot in map(type, leaves(self._description.kwargs))
        return not (self.hides_inside or self._op.kind == "module" or has_named_tensor)

    def report(self, gradient: Any, positions: Sequence[int | None], sent: Sequence[Any]) -> None:
        """A whole pass of a call with one output. `sent` holds the gradients of the inputs at `positions`."""
        self.start()
        cache: ReadCache = {}
        self.take_output(0, gradient, cache)
        self.finish(zip(positions, sent, strict=True), None, None, cache)

    def start(self) -> None:
        emitter = self.emitter
        record = self._record = Record(
            next(emitter.ids), self._op.name, self._number, BACKWARD, *self._description
        )
        record.forward_id, record.repeats = self._forward_id, self.repeats
        record.bypassed = self._op.bypassed
        record.grad_outputs = [None] * len(self._outputs)
        if emitter.sink_watches:
            emitter.sink.before(record)

    def take_output(self, position: int, gradient: Any, cache: ReadCache) -> None:
        name, ids = self._outputs[position].take_shares()
        entry = self.emitter.entries.read(self._reader, gradient, cache, name, ids)
        if self.emitter.sink.borrows and self._op.kind != "builtin":
            entry.stored_value()  # A hand-written backward may overwrite it.
        self._record.grad_outputs[position] = entry  # type: ignore[index]

    def finish(
        self,
        shares: Iterable[tuple[int | None, Any]],
        caveat: str | None,
        error: str | None,
        cache: ReadCache,
    ) -> None:
        """`shares` are the inputs' gradients, each after its position. `caveat` casts doubt on them."""
        emitter, record = self.emitter, self._record
        del self._record
        if emitter.sink_watches:
            emitter.sink.after(record)
        entries: list[Any] = [None] * len(self._inputs)
        name, ids = record.name, (record.id,)
        for position, gradient in shares:
            if gradient is not None and position is not None:
                entries[position] = emitter.entries.read(self._reader, gradient, cache, name, ids)
                self._inputs[position].add_share(name, ids)
        entered = any(record.grad_outputs)
        if entered or any(entries):
            record.grad_inputs, record.caveat, record.error = entries, caveat if entered else BYPASSED, error
            emitter.sink.add(record, None)


class _Release:
    def __init__(self, emitter: Emitter, forward_id: int) -> None:
        self._emitter, self._forward_id = emitter, forward_id

    def __del__(self) -> None:
        self._emitter.release(self._forward_id)
