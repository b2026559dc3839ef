"""How far each element of a result is from the float64 replay, as a multiple of its allowance."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.allowance import Allowance
from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import wide_dtype
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.formats import MASK_LEVEL, limits_of


class Errors(NamedTuple):
    highest: float
    """As a multiple of the element's allowance. Infinite for a NaN or Inf that should not be there."""
    outside: int
    nonfinite: bool
    """Whether there is any NaN or Inf, right or wrong."""


def errors_of(pair: Pair, allowance: Allowance, scale: Array | None = None) -> Errors:
    """`scale` is in the pair's rows."""
    got, expected = pair.rows(pair.got), pair.rows(pair.expected)
    if (highest := _highest_in_one_pass(got, expected, allowance, scale)) <= 1:
        return Errors(highest, 0, False)
    highest, outside, nonfinite = 0.0, 0, False
    for block in pair.blocks():
        allowed = allowance.of(expected[block], None if scale is None else scale[block])
        ratios = _distance(got[block], expected[block])
        ratios /= allowed
        if not (top := ratios.max()) <= 1:
            nonfinite = nonfinite or not np.isfinite(got[block]).all()
            ratios = error_ratios(got[block], expected[block], allowed, allowance, pair.dtype)
            top = ratios.max()
            outside += int(np.count_nonzero(ratios > 1))
        highest = max(highest, float(top))
    return Errors(highest, outside, nonfinite)


def error_ratios(
    got: Array, expected: Array, allowed: Array, allowance: Allowance, dtype: np.dtype[Any]
) -> Array:
    """Each element's error as a multiple of its allowance, with NaN and Inf given their due."""
    limits = limits_of(dtype)
    largest = limits.largest if limits else math.inf
    distance = _distance(got, expected)
    ratios = np.where(distance == 0, 0, np.minimum(distance / allowed, np.finfo(np.float64).max))
    wide = got.astype(wide_dtype(got))
    finite, defined = np.isfinite(wide), np.isfinite(expected)
    too_large = np.abs(expected) + allowed > largest
    # Most 8-bit floats have no Inf: they overflow to NaN, or stop at their largest value.
    no_inf = dtype.itemsize == 1
    overflows = too_large & (
        (np.isinf(wide) & ~(wide.real * expected.real < 0)) | (no_inf & ~(np.abs(wide) < largest))
    )
    overflows |= too_large & np.isnan(wide) & allowance.has_steps
    alike = overflows | (np.isnan(wide) & np.isnan(expected))
    excused = np.where(defined, allowance.tainted, not allowance.strict)
    return np.where(alike, 0, np.where(finite & defined, ratios, np.where(excused, 0, np.inf)))


@functools.cache
def compiled() -> Callable[..., float] | None:
    """`highest_ratio.c`, unless opscope was installed where there is no C compiler."""
    try:
        from opscope.hooks.auditing.accuracy.highest_ratio import highest_ratio
    except ImportError:
        return None
    return highest_ratio


def _highest_in_one_pass(got: Array, expected: Array, allowance: Allowance, scale: Array | None) -> float:
    """Infinite for all that is not plain: another dtype or layout, a NaN, an Inf or a mask."""
    in_one_pass, scale = compiled(), expected if scale is None else scale
    if not in_one_pass or got.dtype not in _kinds() or not expected.dtype == scale.dtype == np.float64:
        return math.inf
    floor, of_scale = allowance.absolute + allowance.tail, 0 if scale is expected else allowance.of_scale
    factors = allowance.relative, floor, allowance.neighbours, of_scale, allowance.ceiling, MASK_LEVEL**2
    return in_one_pass(_kinds().index(got.dtype), got.view(f"u{got.itemsize}"), expected, scale, factors)


def _kinds() -> list[np.dtype[Any]]:
    """As `highest_ratio.c` numbers them."""
    return [numpy_dtype(name) for name in ("float32", "float16", "bfloat16")]


def _distance(got: Array, expected: Array) -> Array:
    difference = got.astype(wide_dtype(expected if expected.dtype.kind == "c" else got))
    difference -= expected
    distance: Array = np.abs(difference, out=None if difference.dtype.kind == "c" else difference)
    return distance
