"""Values that come from a formula, and not from the user's model. A repro writes the formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.precision import largest_finite, widened
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.formats import limits_of


class _Formula(NamedTuple):
    source: str
    values: Callable[[int, int], Array]
    """Given a count and a seed. They are whole numbers that bfloat16 holds exactly."""


_ONES = _Formula("np.ones({count})", lambda count, _: np.ones(count))
_TOGGLE = _Formula("(np.arange({count}) % 2)", lambda count, _: np.arange(count) % 2)
_RAMP = _Formula("(np.arange({count}) % 7 + 1)", lambda count, _: np.arange(count) % 7 + 1)
_SIGNED_RAMP = _Formula("(np.arange({count}) % 7 - 3)", lambda count, _: np.arange(count) % 7 - 3)
# Only the legacy generator gives the same numbers in every release of NumPy.
_NOISE = _Formula(
    "np.random.RandomState({seed}).randint(-127, 128, {count})",
    lambda count, seed: np.random.RandomState(seed).randint(-127, 128, count),
)
_POSITIVE_NOISE = _Formula(
    "np.random.RandomState({seed}).randint(1, 128, {count})",
    lambda count, seed: np.random.RandomState(seed).randint(1, 128, count),
)
_FORMULAS = (_ONES, _TOGGLE, _RAMP, _SIGNED_RAMP, _NOISE, _POSITIVE_NOISE)


def plain_values(like: Array, seed: int) -> Iterator[Array]:
    """Arrays of that shape and dtype, the plainest first. The later ones have its order of magnitude."""
    ways: list[tuple[_Formula, float]] = [(_ONES, 0), (_ONES, 1), (_TOGGLE, 1), (_RAMP, 1)]
    if limits_of(like.dtype):
        ways = [(_ONES, 1), (_RAMP, 1), (_SIGNED_RAMP, 1), (_NOISE, 1 / 64), (_ONES, 0)]
        ways += [(_RAMP, 0.1), (_NOISE, 0.01)]  # For a fault of rounding, which spares the others.
        real = widened(like).real
        ways += [(_ONES, float(f"{extreme:.1g}")) for extreme in (real.max(), real.min())]
        if largest := largest_finite(like):
            scale = 2.0 ** (math.floor(math.log2(largest)) - 6)
            ways += [(_NOISE, scale), (_POSITIVE_NOISE, scale)]
    for formula, factor in dict.fromkeys(ways):
        yield (formula.values(like.size, seed) * factor).astype(like.dtype).reshape(like.shape)


def rounded_values(array: Array) -> Iterator[Array]:
    """For a fault that needs these very values: the same, to ever more places."""
    if limits_of(array.dtype):
        yield from (np.asarray(widened(array).round(places)).astype(array.dtype) for places in range(3))


def formula_of(array: Array, seed: int) -> tuple[str, float] | None:
    """Source for NumPy and a factor, whose product is the array's elements in row-major order."""
    elements = array.reshape(-1).real.astype(np.float64)
    if not array.size or not np.array_equal(elements.astype(array.dtype), array.reshape(-1)):
        return None
    for formula in _FORMULAS:
        values = formula.values(array.size, seed)
        at = np.abs(values).argmax()
        if values[at] and np.array_equal(values * (factor := float(elements[at] / values[at])), elements):
            return formula.source.format(count=array.size, seed=seed), factor
    return None
