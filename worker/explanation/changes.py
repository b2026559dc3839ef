"""The changes to a call that might mend it. Each alters one thing, and says which."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.precision import largest_finite, widened
from opscope.hooks.auditing.trials.layouts import channels_last, laid_out, sliced
from opscope.hooks.auditing.trials.preconditions import slices_may_repeat, values_may_change
from opscope.hooks.frameworks.switches import switches_of
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.resizing import dimension_of, resized
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.formats import eps_of, limits_of
from opscope.hooks.tensors.guards import contiguous_strides, is_contiguous

_FLOATS = ("float32", "float16", "bfloat16", "float64")
_OTHER_INTEGERS = {"int64": "int32", "int32": "int64"}
_BLOCKS = (8, 32, 128)
"""Kernels work in vectors and tiles, and a length that fills its last one takes another path."""
_MOST_PADDING = 1 << 20


class Change(NamedTuple):
    text: str
    """It completes "The fault goes away when"."""
    call: OpCall
    needless_after: Sequence[str] = ()
    """Other changes. If one of those mends the fault, this one says nothing new."""
    coarser: float = 1
    """By how much it widens the allowance."""


def first_of(changes: Iterator[Change]) -> Iterator[Change]:
    """Ways to alter one thing, of which the first that mends the fault is enough."""
    earlier: list[str] = []
    for change in changes:
        yield change._replace(needless_after=(*change.needless_after, *earlier))
        earlier.append(change.text)


def positions_of(call: OpCall) -> list[int]:
    """Of the inputs that have elements, without those that are passed a second time."""
    return [n for n, array in enumerate(call.inputs) if array.size and n not in call.repeats]


def with_input(call: OpCall, position: int, array: Array) -> OpCall:
    return replace(call, inputs=[array if n == position else each for n, each in enumerate(call.inputs)])


def plain_layouts(call: OpCall) -> Iterator[Change]:
    strided = [n for n in positions_of(call) if not is_contiguous(call.inputs[n].shape, call.strides[n])]
    groups = {f"input {n} is contiguous": [n] for n in strided}
    for text, positions in groups.items():
        yield Change(text, laid_out(call, positions, contiguous_strides) or call)
    if len(strided) > 1:
        yield Change(
            "every input is contiguous", laid_out(call, strided, contiguous_strides) or call, [*groups]
        )
    for position, offset in call.offsets.items():
        if offset and position not in call.repeats:
            moved = replace(call, offsets={**call.offsets, position: 0})
            yield Change(f"input {position} has a storage offset of 0", moved)
    for position, (gradient, strides) in enumerate(
        zip(call.grad_outputs or (), call.grad_strides, strict=False)
    ):
        if gradient is not None and strides and not is_contiguous(gradient.shape, strides):
            others = [None if n == position else each for n, each in enumerate(call.grad_strides)]
            yield Change(
                f"the gradient of output {position} is contiguous", replace(call, grad_strides=others)
            )
    for position, earlier in call.repeats.items():
        apart = replace(call, repeats={n: first for n, first in call.repeats.items() if n != position})
        yield Change(f"input {position} is a copy of input {earlier}, and not the same tensor", apart)


def other_layouts(call: OpCall) -> Iterator[Change]:
    """A kernel's fast path for contiguous memory may be the one at fault."""
    for position in positions_of(call):
        array = call.inputs[position]
        if array.size > 1 and is_contiguous(array.shape, call.strides[position]):
            layouts = {"is channels-last": channels_last, "has a gap after each element": sliced}
            laid = {text: laid_out(call, [position], layout) for text, layout in layouts.items()}
            yield from first_of(
                Change(f"input {position} {text}", each) for text, each in laid.items() if each
            )


def settings(call: OpCall) -> Iterator[Change]:
    for text, positions in switches_of(call.framework).flipped(call.switches, call.device):
        yield Change(text, replace(call, switches=positions))
    if call.precision.get("autocast"):
        yield Change("autocast is off", _in_dtype(call, "float32"))


def dtypes(call: OpCall) -> Iterator[Change]:
    present = {array.dtype.name for array in call.inputs if array.dtype.name in _FLOATS}
    if present and not call.precision.get("autocast"):
        largest = max(largest_finite(array) for array in call.inputs if array.dtype.name in _FLOATS)
        for name in _FLOATS:
            if present != {name} and (limits := limits_of(name)) and largest <= limits.largest:
                coarser = max(eps_of(name) / max(map(eps_of, present)), 1)
                yield Change(f"the dtype is {name}", _in_dtype(call, name), coarser=coarser)
    for position in positions_of(call):
        array = call.inputs[position]
        if (other := _OTHER_INTEGERS.get(array.dtype.name)) and (array.astype(other) == array).all():
            yield Change(f"input {position} is {other}", with_input(call, position, array.astype(other)))


def values(call: OpCall) -> Iterator[Change]:
    for position in positions_of(call):
        array = call.inputs[position]
        if array.dtype.name in _FLOATS and values_may_change(call, position):
            for text, changed in _tamer(widened(array)):
                yield Change(
                    f"input {position} {text}", with_input(call, position, changed.astype(array.dtype))
                )


def lengths(
    call: OpCall, smallest: Sequence[Sequence[int]], is_valid: Callable[[OpCall], bool]
) -> Iterator[Change]:
    """Each axis just short of where the fault was seen to begin, and padded."""
    seen: set[tuple[int, int]] = set()
    layouts = [change.text for change in plain_layouts(call)]  # An axis of length 1 has no layout.
    for position in positions_of(call):
        array = call.inputs[position]
        for axis, length in enumerate(array.shape):
            if length == 1 or (position, axis) in seen:
                continue
            padded = [
                -(-length // block) * block for block in _BLOCKS if slices_may_repeat(call, position, axis)
            ]
            padded = [each for each in padded if array.size // length * (each - length) <= _MOST_PADDING]
            for wanted in ([smallest[position][axis] - 1], padded):
                ways = []
                for other in sorted({*wanted} - {0, length}):
                    if dimension := dimension_of(call, position, axis, other, is_valid):
                        seen.update(dimension.axes)
                        text = f"axis {axis} of input {position} has length {other} instead of {length}"
                        changed = resized(call, dimension, np.arange(other) % length)
                        ways.append(Change(text, changed, layouts if other == 1 else ()))
                yield from first_of(iter(ways))


def _in_dtype(call: OpCall, name: str) -> OpCall:
    inputs = [
        array.astype(numpy_dtype(name)) if array.dtype.name in _FLOATS else array for array in call.inputs
    ]
    return replace(call, inputs=inputs, precision={})


def _tamer(array: Array) -> Iterator[tuple[str, Array]]:
    if not np.isfinite(array).all():
        yield "has no NaN or Inf", np.where(np.isfinite(array), array, 1)
    if (largest := largest_finite(array)) and not 1 / 16 <= largest <= 4:
        yield "is scaled to at most 1 in size", np.asarray(array * 2.0 ** -math.ceil(math.log2(largest)))
    if (array < 0).any():
        yield "has no negative values", np.asarray(np.abs(array))
    if (array == 0).any():
        yield "has no zeros", np.where(array == 0, 1, array)
