"""Lengths round the powers of two, where a kernel begins another block or changes its algorithm."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.trials.layouts import channels_last, laid_out, transposed
from opscope.hooks.auditing.trials.preconditions import slices_may_repeat, values_may_change
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.resizing import Dimension, dimension_of, resized
from opscope.hooks.ops.traits import traits_of
from opscope.hooks.tensors.guards import contiguous_strides
from opscope.worker.sweep.case import Case
from opscope.worker.sweep.values import Random, redrawn

LENGTHS = [2**power + step for power in range(4, 13) for step in (-1, 0, 1)]
_MOST_ELEMENTS = 40_000
"""In an input or the results. It lets an axis take every length beside two short ones."""
_LONGEST_FILTER = 33
"""A convolution's work, and the memory of its replay, is its filter's size times its result's."""
_SHORT = 3
_MOST_AXES = 8
_BULKY_LENGTHS = (5, 9, 17, 33, 65, 129)

Measure = Callable[[OpCall], int | None]
"""The number of elements in a call's results. None if the op refuses the call."""


class _Axis(NamedTuple):
    call: OpCall
    dimension: Dimension
    lengths: list[int]
    """Those that keep the call small enough."""


def size_cases(samples: Sequence[OpCall], measure: Measure, random: Random) -> Iterator[Case]:
    """Each axis takes the longest length that it can. The other lengths are dealt out among the axes."""
    by_sample = [list(_axes_of(_shortened(sample, measure), measure)) for sample in samples]
    axes = list(itertools.chain(*by_sample))[:_MOST_AXES]
    dealt = [{axis.lengths[-1]} for axis in axes]
    for turn, length in enumerate(LENGTHS):
        if able := [lengths for axis, lengths in zip(axes, dealt, strict=True) if length in axis.lengths]:
            able[(turn + turn // 3) % len(able)].add(length)  # So that no axis gets only odd lengths.
    for axis, lengths in zip(axes, dealt, strict=True):
        for number, length in enumerate(sorted(lengths, reverse=True)):
            longer = _lengthened(axis.call, axis.dimension, length, random)
            yield Case(longer, f"length {length}", backward=number % 2 == 0)
    for number, own in enumerate(by_sample):
        if not (bulky := _bulky(own, measure, random)):
            continue
        layout = channels_last if bulky.inputs[0].ndim == 4 else transposed
        if number % 2 == 0:
            yield Case(bulky, "every axis long")
        if number < 2 and (strided := laid_out(bulky, range(len(bulky.inputs)), layout)):
            yield Case(strided, "every axis long, and strided", layout=layout)


def _shortened(call: OpCall, measure: Measure) -> OpCall:
    """With each axis cut short where the op allows it, which leaves room for one to grow."""
    for position, axis in _first_axes(call):
        if call.inputs[position].shape[axis] > _SHORT and slices_may_repeat(call, position, axis):
            dimension = dimension_of(call, position, axis, _SHORT, lambda each: bool(measure(each)))
            call = resized(call, dimension, np.arange(_SHORT)) if dimension else call
    return call


def _bulky(axes: Sequence[_Axis], measure: Measure, random: Random) -> OpCall | None:
    """One call with all its axes long at once, as it takes to fill several tiles of a matrix product."""
    bulky, axes = None, [axis for axis in axes if not _spans_a_filter(axis.call, axis.dimension)]
    for length in _BULKY_LENGTHS if len(axes) > 1 else ():
        call = axes[0].call
        for axis in axes:
            if max(array.size for array in call.inputs) <= _MOST_ELEMENTS:
                call = _lengthened(call, axis.dimension, length, random)
        if max(array.size for array in call.inputs) > _MOST_ELEMENTS:
            break
        if not 0 < (measure(call) or 0) <= _MOST_ELEMENTS:
            break
        bulky = call
    return bulky


def _first_axes(call: OpCall) -> list[tuple[int, int]]:
    return [(n, axis) for n, array in enumerate(call.inputs[:2]) for axis in reversed(range(array.ndim))]


def reshaped(call: OpCall, shape: tuple[int, ...], random: Random) -> OpCall | None:
    """The call with `shape` for its first input, and for each other one that has the same."""
    positions = [n for n, array in enumerate(call.inputs) if array.shape == call.inputs[0].shape]
    if not all(values_may_change(call, position) for position in positions):
        return None
    inputs, strides = list(call.inputs), list(call.strides)
    for position in positions:
        inputs[position], strides[position] = np.resize(inputs[position], shape), contiguous_strides(shape)
    return redrawn(replace(call, inputs=inputs, strides=strides), positions, random)


def _axes_of(call: OpCall, measure: Measure) -> Iterator[_Axis]:
    seen: set[tuple[int, int]] = set()
    results = measure(call) or 1

    def power_of(dimension: Dimension) -> int:
        """Of its length, that the results grow with. Those of `diag` grow with the square."""
        grown = measure(resized(call, dimension, np.arange(4 * length) % length)) or results
        return round(math.log(grown / results, 4))

    for position, axis in _first_axes(call):
        length = call.inputs[position].shape[axis]
        if (position, axis) in seen or not slices_may_repeat(call, position, axis):
            continue
        dimension = dimension_of(call, position, axis, 4 * length, lambda each: measure(each) is not None)
        if not dimension or not all(slices_may_repeat(call, *each) for each in dimension.axes):
            continue
        power, alone = power_of(dimension), Dimension(((position, axis),), False)
        if power > 1 and power_of(alone) == 1:  # A product's rows and columns have one length by chance.
            dimension, power = alone, 1
        seen.update(dimension.axes)
        largest = max(call.inputs[n].size for n, _ in dimension.axes)
        lengths = [
            each
            for each in LENGTHS
            if max(largest * each / length, results * (each / length) ** power) <= _MOST_ELEMENTS
            and (each <= _LONGEST_FILTER or not _spans_a_filter(call, dimension))
        ]
        if lengths:
            yield _Axis(call, dimension, lengths)


def _spans_a_filter(call: OpCall, dimension: Dimension) -> bool:
    return traits_of(call.op).convolves and any(n == 1 and axis >= 2 for n, axis in dimension.axes)


def _lengthened(call: OpCall, dimension: Dimension, length: int, random: Random) -> OpCall:
    shortest = min(call.inputs[position].shape[axis] for position, axis in dimension.axes)
    longer = resized(call, dimension, random.integers(shortest, size=length))
    return redrawn(longer, {position for position, _ in dimension.axes}, random)
