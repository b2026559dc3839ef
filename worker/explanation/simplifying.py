"""Makes a failing call small and plain, one step at a time. Each step that still fails is kept."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.trials.preconditions import values_may_change
from opscope.hooks.auditing.trials.shrinking import shrink
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.tensors.guards import distinct_part
from opscope.worker.explanation.changes import positions_of, with_input
from opscope.worker.explanation.plain_values import plain_values, rounded_values


class Simplifier:
    """`fails` runs a call. If the fault shows, it gives the call as it was made."""

    def __init__(
        self, call: OpCall, fails: Callable[[OpCall], OpCall | None], is_valid: Callable[[OpCall], bool]
    ) -> None:
        self.call, self._fails, self._is_valid = call, fails, is_valid
        self.own = {n for n, array in enumerate(self._tensors()) if array is not None and array.size}
        """Which tensors still hold the run's values. The gradients are counted on after the inputs."""
        self.own -= set(call.repeats)

    def shorten(self, *, thorough: bool) -> bool:
        """Whether any axis became shorter."""
        before = [array.shape for array in self.call.inputs]
        shrink(self.call, True, lambda call: self._take(call) or None, self._is_valid, thorough=thorough)
        return before != [array.shape for array in self.call.inputs]

    def plain_memory(self, *, keeps_guards: bool) -> None:
        for position, offset in dict(self.call.offsets).items():
            others = {n: each for n, each in self.call.offsets.items() if n != position}
            is_bare = not keeps_guards and self._take(replace(self.call, offsets=others))
            if not is_bare and offset > 1:
                self._take(replace(self.call, offsets={**others, position: 1}))
        if self.call.backward:
            self._take(replace(self.call, grad_strides=()))

    def plain_values(self) -> None:
        inputs = [n for n in positions_of(self.call) if values_may_change(self.call, n)]
        for number in (*inputs, *range(len(self.call.inputs), len(self._tensors()))):
            if (array := self._tensors()[number]) is None or not array.size:
                continue
            part = distinct_part(array, [*self.call.strides, *self.call.grad_strides][number] or ())
            if self._take_first(number, array, plain_values(part, number)):
                self.own.discard(number)
            else:
                self._take_first(number, array, rounded_values(part))

    def _take_first(self, number: int, array: Array, parts: Iterator[Array]) -> bool:
        for part in parts:
            values = np.array(np.broadcast_to(part, array.shape), order="C")
            if values.tobytes() == array.tobytes() or self._take(self._with(number, values)):
                return True
        return False

    def _tensors(self) -> list[Array | None]:
        return [*self.call.inputs, *(self.call.grad_outputs or ())]

    def _with(self, number: int, values: Array) -> OpCall:
        call, output = self.call, number - len(self.call.inputs)
        if call.grad_outputs is None or output < 0:
            return with_input(call, number, values)
        return replace(
            call, grad_outputs=[values if n == output else g for n, g in enumerate(call.grad_outputs)]
        )

    def _take(self, call: OpCall) -> bool:
        made = self._fails(call)
        self.call = made or self.call
        return made is not None
