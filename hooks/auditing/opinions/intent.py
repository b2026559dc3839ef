"""Tells a gradient that differs from its forward's derivative on purpose from one that is wrong."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.ops.call import Array, OpCall, Results

IDENTITY = "its forward changes nothing, so the op is there for its backward, as in gradient reversal"
STRAIGHT_THROUGH = "its forward rounds or clamps, and its backward passes the gradient straight through"
STEPWISE = "its forward is a step function, so its backward is a surrogate"
OTHER_RANKS = "its backward communicates, and so adds the share of other ranks"

_FEW_VALUES = 1 / 4
_MOSTLY = 7 / 8


def is_identity(inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    """Whether each output holds the values of an input."""
    return all(
        any(same_values(value.astype(output.dtype), output) for value in inputs if value.size == output.size)
        for output in outputs
    )


def passes_straight_through(call: OpCall, got: Results, outputs: Sequence[Array]) -> bool:
    return any(
        _estimates(*(widened(array).reshape(-1) for array in (value, output, gradient, weight)))
        for value, gradient in zip(call.inputs, got.outputs, strict=True)
        for output, weight in zip(outputs, call.grad_outputs or (), strict=True)
        if gradient is not None and weight is not None and value.size == output.size
    )


def is_surrogate(got: Array, derivative: Array) -> bool:
    """Whether the derivative is 0 at nearly every element that was given a gradient."""
    given = got != 0
    return bool(
        given.any() and np.mean(derivative[given] == 0) >= _MOSTLY and _within(derivative != 0, given)
    )


def _within(some: Array, others: Array) -> bool:
    """A gradient that was sent to the wrong elements is missing from the right ones."""
    return bool(not some.any() or others[some].any())


def _estimates(value: Array, output: Array, gradient: Array, weight: Array) -> bool:
    changed = value != output
    if not changed.any() or same_values(np.maximum(value, 0), output):  # A ReLU is no estimator.
        return False
    passed = gradient == weight
    # A quantiser's gradient may be cut off outside its range. A clamp's that is cut off is its derivative.
    if not passed.all() and not (changed.mean() > _MOSTLY and (passed | (gradient == 0)).all()):
        return False
    return np.unique(output[changed]).size <= max(2, _FEW_VALUES * np.unique(value[changed]).size)


def same_values(first: Array, second: Array) -> bool:
    return np.array_equal(widened(first).reshape(-1), widened(second).reshape(-1), equal_nan=True)
