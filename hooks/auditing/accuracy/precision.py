"""The precision at which a call was asked to work, and the float64 in which it is replayed."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.arrays import aligned_bytes
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.formats import (
    FLOAT16_BACKWARD,
    FLOAT16_EPS,
    FLOAT32_EPS,
    eps_of,
    limits_of,
    lowered_eps,
)
from opscope.hooks.tensors.layout import memory_order

_LARGE = 1 << 16


def wide_dtype(array: Array) -> type[np.inexact[Any]]:
    return np.complex128 if array.dtype.kind == "c" else np.float64


def widened(array: Array) -> Array:
    """A copy in the same layout: in float64, unless it is of a dtype that does not round."""
    return converted(array, np.dtype(wide_dtype(array) if limits_of(array.dtype) else array.dtype))


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """A copy in the same layout."""
    if array.size < _LARGE:
        return array.astype(dtype)
    # PyTorch would copy it again to align it.
    order = memory_order(array.strides)
    wide = (
        aligned_bytes(array.size * dtype.itemsize).view(dtype).reshape([array.shape[axis] for axis in order])
    )
    wide[...] = array.transpose(order)
    return wide.transpose(np.argsort(order))


def finite_sizes(array: Array) -> Array:
    """The size of each element, with 0 for a NaN or Inf."""
    sizes: Array = np.abs(array)
    return sizes if sizes.max(initial=0) < math.inf else np.nan_to_num(sizes, posinf=0)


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
    if eps == FLOAT16_EPS and call.backward and traits.engine:
        return max(eps, lowered_eps(call.precision, FLOAT16_BACKWARD))
    return max(eps, lowered_eps(call.precision, traits.engine)) if eps == FLOAT32_EPS else eps


def has_exact_operands(call: OpCall, eps: float) -> bool:
    """Whether a kernel that works at `eps` takes the operands as they are: none is cast to fit the others."""
    numbers = (leaf for leaf in leaves(call.template) if type(leaf) in (int, float))
    significand_bits = 1 - math.log2(eps)
    return all(eps_of(array.dtype) >= eps for array in call.inputs) and all(
        not math.isfinite(number) or (math.frexp(number)[0] * 2**significand_bits).is_integer()
        for number in numbers
    )


def as_autocast(call: OpCall, traits: Traits) -> OpCall:
    """The call with the inputs that its kernel saw, if autocast lowered them first."""
    name = call.precision.get("autocast")
    if not traits.engine or name not in call.output_dtypes:
        return call
    lowered = [
        array.astype(numpy_dtype(name)) if array.dtype == np.float32 else array for array in call.inputs
    ]
    return replace(call, inputs=lowered)
