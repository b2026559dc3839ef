"""Makes one axis of a call's input longer or shorter, with whatever else must change for it to stay valid."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opscope.hooks.ops.call import Array, OpCall

_MOST_GUESSES = 24


class Dimension(NamedTuple):
    """Axes that have one length, as the inner ones of a matrix product do."""

    axes: tuple[tuple[int, int], ...]
    """Each as an input's position and an axis of it."""
    in_arguments: bool
    """Whether the length is also written in a shape among the arguments, as for `layer_norm`."""


def dimension_of(
    call: OpCall, position: int, axis: int, length: int, is_valid: Callable[[OpCall], bool]
) -> Dimension | None:
    """The likeliest dimension with this axis that can be given `length`. No op says which, so it is tried."""
    return next(dimensions_of(call, position, axis, length, is_valid), None)


def dimensions_of(
    call: OpCall, position: int, axis: int, length: int, is_valid: Callable[[OpCall], bool]
) -> Iterator[Dimension]:
    """All of them. Two axes may have one length by chance, and then each can change without the other."""
    indices = np.arange(length) % call.inputs[position].shape[axis]
    guesses = itertools.islice(_guesses(call, position, axis), _MOST_GUESSES)
    return (guess for guess in guesses if is_valid(resized(call, guess, indices)))


def resized(call: OpCall, dimension: Dimension, indices: Array) -> OpCall:
    """The call with the slices at `indices` along the dimension. Each input keeps its kind of layout."""
    inputs = list(call.inputs)
    for position, axis in dimension.axes:
        inputs[position] = inputs[position].take(indices, axis)
    template = call.template
    if dimension.in_arguments:
        position, axis = dimension.axes[0]
        template = _with_length(template, call.inputs[position].shape[axis], len(indices))
    strides = [
        restrided(old.shape, steps, new.shape)
        for old, steps, new in zip(call.inputs, call.strides, inputs, strict=False)
    ]
    return replace(call, inputs=inputs, template=template, strides=strides)


def _guesses(call: OpCall, position: int, axis: int) -> Iterator[Dimension]:
    """Those that change more come first: a kernel may read past an operand that was left short."""
    shape = call.inputs[position].shape
    length, from_end = shape[axis], axis - len(shape)
    choices: list[list[tuple[tuple[int, int], ...]]] = []
    for other, array in enumerate(call.inputs):
        alike = [n for n in range(array.ndim) if array.shape[n] == length]
        alike.sort(key=lambda n: (n - array.ndim != from_end, n != axis))  # As broadcasting aligns them.
        if other != position and alike:
            choices.append([*(((other, n),) for n in alike), ()])
    in_arguments = _with_length(call.template, length, -1) != call.template
    for chosen in itertools.product(*choices):
        axes = ((position, axis), *itertools.chain(*chosen))
        yield Dimension(axes, False)
        if in_arguments:
            yield Dimension(axes, True)


def _with_length(template: Any, old: int, new: int) -> Any:
    def changed(value: Any) -> Any:
        if not isinstance(value, tuple | list) or old not in value or {*map(type, value)} != {int}:
            return value
        last = len(value) - 1 - value[::-1].index(old)
        return type(value)(new if n == last else each for n, each in enumerate(value))

    args, kwargs = template
    return tuple(map(changed, args)), {name: changed(value) for name, value in kwargs.items()}


def restrided(shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]) -> tuple[int, ...]:
    """Strides for `new_shape` with the same order of axes, the same gaps and the same broadcast axes."""
    result, old_span, new_span = [0] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis], -axis)):
        if strides[axis]:
            result[axis] = new_span + max(strides[axis] - old_span, 0)
            old_span, new_span = strides[axis] * shape[axis], result[axis] * new_shape[axis]
    return tuple(result)
