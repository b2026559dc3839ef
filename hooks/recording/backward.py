"""Turns the gradients of one forward call into its backward record."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opscope.hooks.frameworks.interceptor import Interceptor, Op
from opscope.hooks.ops.arguments import TensorSlot, leaves
from opscope.hooks.ops.record import BACKWARD, Record
from opscope.hooks.recording.provenance import Origin
from opscope.hooks.recording.tensor_reader import ReadCache

if TYPE_CHECKING:
    from opscope.hooks.recording.recorder import Recorder

BYPASSED = "an output was changed in place through another view"


class Backward:
    """Each pass calls `start`, `take_output` for each output, then `finish`, all inside `recorder.at_work`.

    It holds none of the forward call's entries, which would keep their values as long as the graph lives.
    """

    _record: Record

    def __init__(
        self,
        recorder: Recorder,
        interceptor: Interceptor,
        op: Op,
        forward: Record,
        described: tuple[Any, ...],
        inputs: list[Origin],
        outputs: list[Origin],
    ) -> None:
        """`described` holds the fields that both records have alike, from `step` to `precision`."""
        self.recorder = recorder
        self.repeats: Mapping[int, int] = forward.repeats
        """The repeated inputs whose shares can't be told apart."""
        self.reads_early = op.kind != "builtin" or recorder.sink_watches
        """Whether to take the outputs' gradients before the op's backward runs, which may change them."""
        self._interceptor = interceptor
        self._inputs, self._outputs = inputs, outputs
        self._forward_id, self._op, self._number = forward.id, op, forward.number
        self._described = described

    def tell_of_end(self) -> None:
        """Has the sink told when this is gone, after which no more backward records can come."""
        self._end = _End(self.recorder, self._forward_id)

    @property
    def hides_inside(self) -> bool:
        return self._op.kind == "custom" and not self._op.shows_inside

    @property
    def by_position(self) -> bool:
        """Whether the call was of a single function, and its tensors were in the order of its parameters."""
        *_, kind, _, kwargs, _ = self._described
        return not self.hides_inside and kind != "module" and TensorSlot not in map(type, leaves(kwargs))

    def report(self, gradient: Any, positions: Sequence[int | None], sent: Sequence[Any]) -> None:
        """A whole pass of a call with one output. `sent` holds the gradients of the inputs at `positions`."""
        self.start()
        moment: ReadCache = {}
        self.take_output(0, gradient, moment)
        self.finish(zip(positions, sent, strict=True), None, None, moment)

    def start(self) -> None:
        recorder = self.recorder
        record = self._record = Record(
            next(recorder.ids), self._op.name, self._number, BACKWARD, *self._described
        )
        record.forward_id, record.repeats = self._forward_id, self.repeats
        record.grad_outputs = [None] * len(self._outputs)
        if recorder.sink_watches:
            recorder.sink.before(record)

    def take_output(self, position: int, gradient: Any, moment: ReadCache) -> None:
        name, ids = self._outputs[position].take_shares()
        entry = self.recorder.read(self._interceptor, gradient, moment, name, ids)
        self._record.grad_outputs[position] = entry  # type: ignore[index]

    def finish(
        self,
        shares: Iterable[tuple[int | None, Any]],
        caveat: str | None,
        error: str | None,
        moment: ReadCache,
    ) -> None:
        """`shares` are the inputs' gradients, each after its position. `caveat` casts doubt on them."""
        recorder, record = self.recorder, self._record
        del self._record
        if recorder.sink_watches:
            recorder.sink.after(record)
        entries: list[Any] = [None] * len(self._inputs)
        name, ids = record.name, (record.id,)
        for position, gradient in shares:
            if gradient is not None and position is not None:
                entries[position] = recorder.read(self._interceptor, gradient, moment, name, ids)
                self._inputs[position].add_share(name, ids)
        entered = any(record.grad_outputs)
        if entered or any(entries):
            record.grad_inputs, record.caveat, record.error = entries, caveat if entered else BYPASSED, error
            recorder.sink.add(record, None)


class _End:
    def __init__(self, recorder: Recorder, forward_id: int) -> None:
        self._recorder, self._forward_id = recorder, forward_id

    def __del__(self) -> None:
        self._recorder.release(self._forward_id)
