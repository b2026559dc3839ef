"""Turns the gradients of one forward call into its backward record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opscope.hooks.adapters.interceptor import Interceptor, Op
from opscope.hooks.arguments import Slot, leaves
from opscope.hooks.origins import Origin
from opscope.hooks.record import BACKWARD, Entry, Record

if TYPE_CHECKING:
    from opscope.hooks.recorder import Recorder

BYPASSED = "an output was changed in place through another view"


class Backward:
    """An adapter calls `report`, or else `start`, `take_output`, `take_input` and `finish`, once per pass.

    It holds none of the forward call's entries, which would keep their values as long as the graph lives.
    """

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
        self.awaited = False
        """Whether the sink was told that a backward record may come."""
        self.repeats: Mapping[int, int] = forward.repeats
        """An adapter that can tell the shares of a repeated input apart empties this."""
        self.reads_early = op.kind != "builtin" or recorder.sink_watches
        """Whether the outputs' gradients must be taken before the op's backward runs, which may change them."""
        self.hides_inside = op.kind == "custom" and not op.shows_inside
        self._interceptor = interceptor
        self._inputs, self._outputs = inputs, outputs
        self._forward_id = forward.id
        self._record: Record | None = None
        self._call = (
            *(forward.op, forward.number, BACKWARD, forward.step, forward.module, forward.module_type),
            *(forward.file, forward.line, forward.framework, forward.function, forward.kind),
            *(forward.args, forward.kwargs, forward.precision),
        )

    def __del__(self) -> None:
        if self.awaited:
            self.recorder.release(self._forward_id)

    @property
    def by_position(self) -> bool:
        """Whether the call was of a single function, and its tensors were in the order of its parameters."""
        *_, kind, _, kwargs, _ = self._call
        return not self.hides_inside and kind != "module" and Slot not in map(type, leaves(kwargs))

    def report(self, grad_outputs: Sequence[Any], grad_inputs: Sequence[Any]) -> None:
        """One gradient or None for each output, and for each input."""
        self.start()
        for index, gradient in enumerate(grad_outputs):
            self.take_output(index, gradient)
        self.stop()
        for index, gradient in enumerate(grad_inputs):
            self.take_input(index, gradient)
        self.finish()

    def start(self) -> None:
        """The op's backward is about to run."""
        recorder = self.recorder
        if not recorder.takes_gradients:
            self._record = None
            return
        record = self._record = Record(next(recorder.ids), *self._call)  # type: ignore[arg-type]
        record.forward_id, record.repeats = self._forward_id, self.repeats
        record.grad_outputs, record.grad_inputs = [None] * len(self._outputs), [None] * len(self._inputs)
        if recorder.sink_watches:
            with recorder.hidden():
                recorder.sink.before(record)

    def stop(self) -> None:
        """The op's backward has run."""
        if self._record is not None and self.recorder.sink_watches:
            with self.recorder.hidden():
                self.recorder.sink.after(self._record)

    def take_output(self, index: int, gradient: Any) -> None:
        if self._record is not None and gradient is not None:
            entry = self._record.grad_outputs[index] = self._read(gradient)  # type: ignore[index]
            self._outputs[index].take_gradient().mark(entry)

    def take_input(self, index: int, gradient: Any) -> None:
        record = self._record
        if record is not None and gradient is not None:
            entry = record.grad_inputs[index] = self._read(gradient)  # type: ignore[index]
            entry.producer, entry.producer_ids = record.name, (record.id,)
            self._inputs[index].add_share(entry.producer, record.id)

    def finish(self, caveat: str | None = None, error: str | None = None) -> None:
        """`caveat` says why the gradients may not be this op's own. A pass with no gradient leaves no record."""
        record, self._record = self._record, None
        if record is not None and (any(record.grad_outputs) or any(record.grad_inputs)):
            record.caveat, record.error = caveat if any(record.grad_outputs) else BYPASSED, error
            self.recorder.deliver(record, None)

    def _read(self, gradient: Any) -> Entry:
        return self.recorder.read(self._interceptor, gradient)
