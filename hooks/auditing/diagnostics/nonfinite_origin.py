"""Describes a NaN or Inf that an op gave, and that a correct kernel gives too."""

from __future__ import annotations

import math

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Evidence, Worst
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.tensors.formats import limits_of


def nonfinite_origin_in(call: OpCall, pair: Pair) -> Fault | None:
    """An overflow is chosen before a NaN, and a NaN before an Inf. None if all of `pair` is finite."""
    limits = limits_of(pair.dtype)
    if limits is None or np.isfinite(pair.got).all():
        return None
    got = widened(pair.got)
    overflows = ~np.isfinite(got) & np.isfinite(pair.expected)
    if overflows.any():
        chosen, worst = overflows, pair.worst(np.where(overflows, np.abs(pair.expected), -1))
        cause = f"overflows {pair.dtype.name} on the way to a true value of {worst.expected:.6g}"
        if abs(worst.expected) > 0.99 * limits.largest:
            cause = f"overflows {pair.dtype.name} (up to {limits.largest:.6g}) with {worst.expected:.6g}"
    else:
        chosen = np.isnan(got) if np.isnan(got).any() else np.isinf(got)
        worst = pair.worst(chosen)
        cause = f"becomes {'NaN' if math.isnan(worst.got) else worst.got}{_origin(call, pair, worst.index)}"
    message = f"{pair.name} {cause} ({np.count_nonzero(chosen):,} of {got.size:,} elements)"
    return Fault("nonfinite", message, worst, evidence=Evidence(call, pair.expected, np.zeros(())))


def is_overflow(worst: Worst) -> bool:
    """Whether the true value is finite, and only too large for its dtype."""
    return math.isfinite(worst.expected)


def _origin(call: OpCall, pair: Pair, index: tuple[int, ...]) -> str:
    def values(arrays: list[Array | None]) -> str:
        alike = [array for array in arrays if array is not None and array.shape == pair.got.shape]
        return " and ".join(f"{widened(np.asarray(array[index])).item():.6g}" for array in alike[:3])

    inputs, gradients = values([*call.inputs]), values(call.grad_outputs or [])
    where = f" where its input is {inputs}" if inputs else ""
    return f"{where}, under a gradient of {gradients}" if gradients else where
