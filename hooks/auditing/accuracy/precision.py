"""How finely dtypes round, and the precision at which a call was asked to work."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.record import memory_order
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.arrays import aligned_bytes
from opscope.hooks.tensors.dtypes import numpy_dtype

FLOAT32_EPS = 2.0**-23
MASK_LEVEL = -9e3
"""Values this low are taken for the stand-ins for -inf that attention masks use, from -10,000 down."""
_LARGE = 1 << 16
_TF32_EPS = 2.0**-9  # Twice its true spacing, since some hardware truncates to it.


class Limits(NamedTuple):
    eps: float
    """The spacing of values at 1."""
    least: float
    """The smallest value that a kernel must keep. Devices flush subnormals where the range is wide."""
    largest: float


@cache
def limits_of(dtype: np.dtype[Any] | str) -> Limits | None:
    """None for a dtype that does not round, such as an integer."""
    try:
        info = ml_dtypes.finfo(numpy_dtype(dtype) if isinstance(dtype, str) else dtype)
    except ValueError:
        return None
    normal = float(info.smallest_normal)
    return Limits(float(info.eps), normal if normal < 1e-30 else normal * float(info.eps), float(info.max))


def eps_of(dtype: np.dtype[Any] | str) -> float:
    limits = limits_of(dtype)
    return limits.eps if limits else 0.0


def wide_dtype(array: Array) -> type[np.inexact[Any]]:
    return np.complex128 if array.dtype.kind == "c" else np.float64


def widened(array: Array) -> Array:
    """A copy in the same layout: in float64, unless it is of a dtype that does not round."""
    dtype = np.dtype(wide_dtype(array) if limits_of(array.dtype) else array.dtype)
    if array.size < _LARGE:
        return array.astype(dtype)
    # PyTorch would copy it again to align it.
    order = memory_order(array.strides)
    wide = (
        aligned_bytes(array.size * dtype.itemsize).view(dtype).reshape([array.shape[axis] for axis in order])
    )
    wide[...] = array.transpose(order)
    return wide.transpose(np.argsort(order))


def largest_finite(array: Array) -> float:
    """The size of the largest element, leaving out NaN and Inf."""
    sizes = np.abs(array.astype(np.float32) if array.itemsize < 4 else array)
    largest = float(sizes.max(initial=0))
    return largest if np.isfinite(largest) else float(sizes[np.isfinite(sizes)].max(initial=0))


def working_eps(call: OpCall, got: Results, traits: Traits) -> float:
    """The coarsest rounding that a correct kernel may apply to its inputs, or on its way."""
    arrays = [array for array in (*got.outputs, *got.changed.values()) if array is not None]
    promotes = traits.pointwise and "out" not in call.template[1]  # So it works in its result's dtype.
    if not promotes or not any(eps_of(array.dtype) for array in arrays):
        arrays += call.inputs
    roundings = [eps_of(array.dtype) for array in arrays] + [eps_of(name) for name in call.output_dtypes]
    eps = max(roundings, default=0.0)
    if eps == FLOAT32_EPS and traits.engine:
        if call.precision.get(f"bf16_{traits.engine}"):
            return eps_of("bfloat16")
        if call.precision.get(f"tf32_{traits.engine}"):
            return _TF32_EPS
    return eps


def as_autocast(call: OpCall, traits: Traits) -> OpCall:
    """The call with the inputs that its kernel saw, if autocast lowered them first."""
    name = call.precision.get("autocast")
    if not traits.engine or name not in call.output_dtypes:
        return call
    lowered = [
        array.astype(numpy_dtype(name)) if array.dtype == np.float32 else array for array in call.inputs
    ]
    return replace(call, inputs=lowered)
