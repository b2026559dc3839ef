"""Turns the gradients of one forward call into its backward record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opscope.hooks.adapters.interceptor import Interceptor, Op
from opscope.hooks.arguments import Slot, leaves
from opscope.hooks.origins import Origin
from opscope.hooks.reader import Moment
from opscope.hooks.record import BACKWARD, Record

if TYPE_CHECKING:
    from opscope.hooks.recorder import Recorder

BYPASSED = "an output was changed in place through another view"


class Backward:
    """Each pass calls `start`, `take_output` for each output, then `finish`, all inside `recorder.at_work`.

    It holds none of the forward call's entries, which would keep their values as long as the graph lives.
    """

    awaited = False
    """Whether the sink was told that a backward record may come."""
    _record: Record

    def __init__(
        self,
        recorder: Recorder,
        interceptor: Interceptor,
        op: Op,
        forward: Record,
        inputs: list[Origin],
        outputs: list[Origin],
    ) -> None:
        self.recorder = recorder
        self.repeats: Mapping[int, int] = forward.repeats
        """The repeated inputs whose shares can't be told apart."""
        self.reads_early = op.kind != "builtin" or recorder.sink_watches
        """Whether to take the outputs' gradients before the op's backward runs, which may change them."""
        self.hides_inside = op.kind == "custom" and not op.shows_inside
        self._interceptor = interceptor
        self._inputs, self._outputs = inputs, outputs
        self._forward_id = forward.id
        self._call = (
            forward.op, forward.number, BACKWARD, forward.step, forward.module, forward.module_type,
            forward.file, forward.line, forward.framework, forward.function, forward.kind,
            forward.args, forward.kwargs, forward.precision,
        )  # fmt: skip

    def __del__(self) -> None:
        if self.awaited:
            self.recorder.release(self._forward_id)

    @property
    def by_position(self) -> bool:
        """Whether the call was of a single function, and its tensors were in the order of its parameters."""
        *_, kind, _, kwargs, _ = self._call
        return not self.hides_inside and kind != "module" and Slot not in map(type, leaves(kwargs))

    def report(self, gradient: Any, positions: Sequence[int | None], sent: Sequence[Any]) -> None:
        """A whole pass of a call with one output. `sent` holds the gradients of the inputs at `positions`."""
        self.start()
        moment: Moment = {}
        self.take_output(0, gradient, moment)
        pairs = zip(positions, sent, strict=True)
        shares = {at: share for at, share in pairs if at is not None and share is not None}
        self.finish(shares, None, None, moment)

    def start(self) -> None:
        recorder = self.recorder
        record = self._record = Record(next(recorder.ids), *self._call)
        record.forward_id, record.repeats = self._forward_id, self.repeats
        record.grad_outputs = [None] * len(self._outputs)
        if recorder.sink_watches:
            recorder.sink.before(record)

    def take_output(self, position: int, gradient: Any, moment: Moment) -> None:
        entry = self.recorder.reader.read(self._interceptor, gradient, moment)
        entry.producer, entry.producer_ids = self._outputs[position].take_shares()
        self._record.grad_outputs[position] = entry  # type: ignore[index]

    def finish(
        self, shares: Mapping[int, Any], caveat: str | None, error: str | None, moment: Moment
    ) -> None:
        """`shares` are the inputs' gradients by position. `caveat` says why they may not be this op's own."""
        recorder, record = self.recorder, self._record
        del self._record
        if recorder.sink_watches:
            recorder.sink.after(record)
        entries: list[Any] = [None] * len(self._inputs)
        name, ids = record.name, (record.id,)
        for position, gradient in shares.items():
            entry = entries[position] = recorder.reader.read(self._interceptor, gradient, moment)
            entry.producer, entry.producer_ids = name, ids
            self._inputs[position].add_share(name, ids)
        entered = any(record.grad_outputs)
        if entered or shares:
            record.grad_inputs, record.caveat, record.error = entries, caveat if entered else BYPASSED, error
            recorder.sink.add(record, None)
