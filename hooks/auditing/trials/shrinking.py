"""Shrinks a call that fails to a small and plain one that still does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.resizing import Dimension, dimension_of, dimensions_of, resized
from opscope.hooks.tensors.guards import contiguous_strides

F = TypeVar("F")

_MOST_TRIALS = 120
_OTHER_DIMENSIONS = 3
_SHORT_LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257)


def shrink(
    call: OpCall,
    failure: F,
    fails: Callable[[OpCall], F | None],
    is_valid: Callable[[OpCall], bool],
    *,
    thorough: bool = False,
) -> tuple[OpCall, F]:
    """The smallest call that was found to fail, and its failure.

    `fails` runs a call, and gives its failure or None. `is_valid` says whether the op accepts a call at all.
    Only inputs are changed, so to check a backward pass `fails` makes gradients that fit the outputs.
    `thorough` also tries short lengths that bisection would pass over, and leaves it to `fails` to stop.
    """
    search = _Search(call, failure, fails, thorough)
    for position in range(len(call.strides)):
        search.simplify_layout(position)
    axes = [(position, axis) for position, array in enumerate(call.inputs) for axis in range(array.ndim)]
    for position, axis in sorted(axes, key=lambda each: -call.inputs[each[0]].shape[each[1]]):
        length = search.call.inputs[position].shape[axis]
        for dimension in _dimensions(search.call, position, axis, is_valid, thorough) if length > 1 else ():
            search.shorten(dimension, length)
            if search.call.inputs[position].shape[axis] < length:
                break
    return search.call, search.failure


def _dimensions(
    call: OpCall, position: int, axis: int, is_valid: Callable[[OpCall], bool], thorough: bool
) -> Iterator[Dimension]:
    length = call.inputs[position].shape[axis]
    shorter = dict.fromkeys((length - 1, length // 2))  # It may have to stay even.
    likeliest = next(filter(None, (dimension_of(call, position, axis, n, is_valid) for n in shorter)), None)
    if likeliest:
        yield likeliest
    if likeliest and thorough and len(likeliest.axes) > 1:
        # They are tried longer, since an axis of length 1 would be broadcast.
        others = (
            each for each in dimensions_of(call, position, axis, length + 1, is_valid) if each != likeliest
        )
        yield from itertools.islice(others, _OTHER_DIMENSIONS)


class _Search(Generic[F]):
    def __init__(self, call: OpCall, failure: F, fails: Callable[[OpCall], F | None], thorough: bool) -> None:
        self.call, self.failure = call, failure
        self._fails, self._thorough = fails, thorough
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
        short = (each for each in _SHORT_LENGTHS if self._thorough and each < length)
        length = next((each for each in short if self._keep(dimension, 0, each)), length)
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
        failure = self._fails(call) if self._thorough or self._trials <= _MOST_TRIALS else None
        if failure is not None:
            self.call, self.failure = call, failure
        return failure is not None
