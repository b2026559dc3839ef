"""How far each element of a result may be from the float64 replay, and how far it is.

An element's allowance is the sum of
- rounding: two steps of its own dtype;
- accumulation: what a float32 accumulator loses, which grows with the root of the number of terms;
- conditioning: a few times its spread, which is how far it moves when the inputs move by one rounding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import largest_finite, wide_dtype
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS, MASK_LEVEL, limits_of

_ROUNDING_STEPS = 2.0
_HALF_STEP = 0.5 + 2**-7  # A cast may go through float32, and so round twice.
_FEW_TERMS = 16.0
_MOST_GROWTH = 512.0
_SPREADS_POINTWISE = 3.0
_SPREADS = 5.0
_NARROW_SUMS = 4.0
_WINOGRAD = 400.0  # cuDNN's 3 x 3 weight gradients were up to 240 eps of their neighbours off, on an H200.


@dataclass(frozen=True, slots=True)
class Allowance:
    """The factors of the terms that make up each element's allowance."""

    relative: float
    absolute: float
    tail: float = 0.0
    """Absolute too, but with no direction: for results near 0 of a formula whose steps each round."""
    neighbours: float = 0.0
    """Of the size of the element's row: a sum that cancels keeps the error of the sums beside it."""
    spreads: float = 0.0
    slack: float = 1.0
    """Of the spread itself."""
    strict: bool = False
    """Whether a NaN or Inf of the replay must be matched."""
    poisoned: bool = False
    """Whether a NaN or Inf went in, which kernels may spread further than the replay does."""

    @classmethod
    def stated(cls, tolerance: Tolerance) -> Allowance:
        return cls(tolerance.rtol, tolerance.atol, strict=True)

    def of(self, expected: Array, spread: Array | None) -> Array:
        """The allowance of each element of some rows."""
        allowed: Array = np.abs(expected).astype(np.float64, copy=False)
        floor: Array | float = self.absolute + self.tail
        if self.neighbours:
            sizes, ordinary = _row_sizes(allowed), None
            if not sizes.max() < -MASK_LEVEL / expected.shape[1] ** 0.5:
                ordinary = np.isfinite(expected) & (expected.real > MASK_LEVEL)
                sizes = _row_sizes(allowed, ordinary)
            floor += self.neighbours * sizes
            if spread is not None:
                # A few replays may by chance leave one element still. Its row tells what it could have done.
                spread = np.maximum(spread, _row_sizes(spread, ordinary) / 2)
        allowed *= self.relative
        allowed += floor
        if spread is not None:
            allowed += self.spreads * self.slack * spread
        return allowed


class Errors(NamedTuple):
    highest: float
    """As a multiple of the element's allowance. Infinite for a NaN or Inf that should not be there."""
    outside: int
    nonfinite: bool
    """Whether there is any NaN or Inf, right or wrong."""


def allowance_for(call: OpCall, pair: Pair, traits: Traits, eps: float) -> Allowance:
    """For a result that rounds. `eps` is the call's working precision."""
    limits = limits_of(pair.dtype)
    assert limits
    strict = traits.pointwise and not call.backward and pair.got.dtype.kind != "c"
    if traits.moves and not call.backward:
        return Allowance(_HALF_STEP * limits.eps, limits.smallest_kept, strict=strict)

    accumulator = min(eps, FLOAT32_EPS)
    summed = not traits.pointwise or any(pair.got.size < array.size for array in _sources(call))
    growth = _FEW_TERMS + (min(math.sqrt(_terms(call, pair, traits)), _MOST_GROWTH) if summed else 0)
    if traits.resamples:
        growth += 4 * max(max(array.shape, default=1) for array in (pair.got, *_sources(call)))
    typical = 0.0 if summed else _typical(pair)
    absolute = _ROUNDING_STEPS * limits.smallest_kept + growth * accumulator * typical
    if traits.adds_one:
        absolute += _FEW_TERMS * accumulator * _unit(call)
    return Allowance(
        relative=_ROUNDING_STEPS * max(eps, limits.eps) + growth * accumulator,
        absolute=absolute,
        tail=(2 if traits.adds_one else 0.5) * eps * typical,
        neighbours=(growth + _WINOGRAD * _may_transform(call, traits)) * accumulator if summed else 0.0,
        spreads=(_SPREADS if summed else _SPREADS_POINTWISE) + 2 * growth * accumulator / eps,
        slack=_NARROW_SUMS
        if call.op in ("layer_norm", "native_layer_norm", "embedding")
        and call.backward
        and pair.position
        and eps > accumulator
        else 1,
        strict=strict,
    )


def errors_of(pair: Pair, allowance: Allowance, spread: Array | None = None) -> Errors:
    """`spread` is in the pair's rows."""
    got, expected = pair.rows(pair.got), pair.rows(pair.expected)
    highest, outside, nonfinite = 0.0, 0, False
    for block in pair.blocks():
        allowed = allowance.of(expected[block], None if spread is None else spread[block])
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
    alike = overflows | (np.isnan(wide) & np.isnan(expected))
    excused = np.where(defined, allowance.poisoned, not allowance.strict)
    return np.where(alike, 0, np.where(finite & defined, ratios, np.where(excused, 0, np.inf)))


def _distance(got: Array, expected: Array) -> Array:
    difference = got.astype(wide_dtype(expected if expected.dtype.kind == "c" else got))
    difference -= expected
    distance: Array = np.abs(difference, out=None if difference.dtype.kind == "c" else difference)
    return distance


def _row_sizes(rows: Array, chosen: Array | None = None) -> Array:
    """The root mean square of each row, as a column. Elements that are not `chosen` count as 0."""
    if chosen is not None:
        rows = np.where(chosen, rows, 0)
    sizes: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])[:, None]
    return sizes if chosen is None else np.nan_to_num(sizes, posinf=0)


def _may_transform(call: OpCall, traits: Traits) -> bool:
    return traits.convolves and len(call.inputs) > 1 and call.inputs[1].shape[2:] in ((3, 3), (5, 5))


def _sources(call: OpCall) -> list[Array]:
    return [array for array in call.grad_outputs or () if array is not None] or call.inputs


def _terms(call: OpCall, pair: Pair, traits: Traits) -> float:
    """Roughly how many terms are summed into one element, at most."""
    if traits.per_channel and call.inputs[0].ndim > 1:
        return call.inputs[0].size / int(call.inputs[0].shape[1])
    arrays = (*call.inputs, *_sources(call))
    return max((max([*array.shape, array.size / pair.got.size]) for array in arrays), default=1)


def _typical(pair: Pair) -> float:
    sizes = np.abs(pair.sample[1])
    sizes = sizes[sizes < -MASK_LEVEL]
    return float(np.partition(sizes, sizes.size // 2)[sizes.size // 2]) if sizes.size else 0.0


def _unit(call: OpCall) -> float:
    """What the 1 in an op's formula has become in its result."""
    return largest_finite(_sources(call)[0]) if call.backward else 1.0
