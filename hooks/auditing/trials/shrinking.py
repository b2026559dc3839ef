"""Shrinks a call that fails to a small and plain one that still does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.resizing import Dimension, dimension_of, resized
from opscope.hooks.tensors.guards import contiguous_strides

F = TypeVar("F")

_MOST_TRIALS = 120


def shrink(
    call: OpCall, failure: F, fails: Callable[[OpCall], F | None], is_valid: Callable[[OpCall], bool]
) -> tuple[OpCall, F]:
    """The smallest call that was found to fail, and its failure.

    `fails` runs a call, and gives its failure or None. `is_valid` says whether the op accepts a call at all.
    Only inputs are changed, so to check a backward pass `fails` makes gradients that fit the outputs.
    """
    search = _Search(call, failure, fails)
    for position in range(len(call.strides)):
        search.simplify_layout(position)
    axes = [(position, axis) for position, array in enumerate(call.inputs) for axis in range(array.ndim)]
    for position, axis in sorted(axes, key=lambda each: -call.inputs[each[0]].shape[each[1]]):
        length = search.call.inputs[position].shape[axis]
        if length > 1 and (dimension := dimension_of(search.call, position, axis, length - 1, is_valid)):
            search.shorten(dimension, length)
    return search.call, search.failure


class _Search(Generic[F]):
    def __init__(self, call: OpCall, failure: F, fails: Callable[[OpCall], F | None]) -> None:
        self.call, self.failure = call, failure
        self._fails = fails
        self._trials = 0

    def simplify_layout(self, position: int) -> None:
        if self.call.offsets.get(position):
            self._take(replace(self.call, offsets={**self.call.offsets, position: 0}))
        strides = list(self.call.strides)
        strides[position] = contiguous_strides(self.call.inputs[position].shape)
        if strides != list(self.call.strides):
            self._take(replace(self.call, strides=strides))

    def shorten(self, dimension: Dimension, length: int) -> None:
        """Halving finds an element that matters. Bisecting the rest finds a length that does."""
        while length > 1:
            half = length // 2
            if self._keep(dimension, 0, half):
                length = half
            elif self._keep(dimension, half, length):
                length -= half
            else:
                break
        passes = length // 2
        while length - passes > 1:
            middle = (passes + length) // 2
            if self._keep(dimension, 0, middle):
                length = middle
            else:
                passes = middle

    def _keep(self, dimension: Dimension, start: int, stop: int) -> bool:
        return self._take(resized(self.call, dimension, np.arange(start, stop)))

    def _take(self, call: OpCall) -> bool:
        self._trials += 1
        failure = self._fails(call) if self._trials <= _MOST_TRIALS else None
        if failure is not None:
            self.call, self.failure = call, failure
        return failure is not None
