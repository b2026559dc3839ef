"""Maps a random op's results to ranks: numbers that are uniform on [0, 1] if the results follow their law."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opscope.hooks.ops.call import Array

_ROUNDINGS = 2  # In eps: a kernel may round a standard draw, its product with the scale, and the shift.
_MOST_EVENTS = 2000


class Ranks(NamedTuple):
    low: Array
    high: Array
    """A result that was rounded stands for all the ranks between these."""
    impossible: Array
    """Which results the law never gives."""


class Sample(NamedTuple):
    values: Array
    """In float64."""
    eps: float
    """Of their own dtype."""


def _continuous(sample: Sample, cdf: Callable[[Array], Array], shift: Any, impossible: Any = False) -> Ranks:
    reach = _ROUNDINGS * sample.eps * np.maximum(np.abs(sample.values), np.abs(shift))
    return Ranks(cdf(sample.values - reach), cdf(sample.values + reach), impossible | np.isnan(sample.values))


def _discrete(below: Array, mass: Array, impossible: Array) -> Ranks:
    """A result's rank is spread over its own probability."""
    ranks = below + mass * np.random.default_rng(0).random(np.shape(impossible))
    return Ranks(ranks, ranks, impossible)


def _uniform(sample: Sample, low: float, high: float) -> Ranks:
    values, reach = sample.values, sample.eps * max(abs(low), abs(high))
    outside = (values < low - reach) | (values > high + reach)
    if (low, high) == (0, 1):  # Programs rely on it, as in `log(1 - u)`.
        outside = (values < 0) | (values >= 1)
    return _continuous(sample, lambda x: (x - low) / (high - low), low, outside)


def _normal(sample: Sample, mean: Any, std: Any) -> Ranks:
    return _continuous(sample, lambda x: _standard_normal((x - mean) / std), mean, np.isinf(sample.values))


def _log_normal(sample: Sample, mean: float, std: float) -> Ranks:
    return _continuous(sample, lambda x: _standard_normal((np.log(x) - mean) / std), 0, sample.values < 0)


def _exponential(sample: Sample, rate: float) -> Ranks:
    return _continuous(
        sample, lambda x: -np.expm1(-rate * x), 0, (sample.values < 0) | np.isinf(sample.values)
    )


def _cauchy(sample: Sample, median: float, scale: float) -> Ranks:
    return _continuous(sample, lambda x: 0.5 + np.arctan((x - median) / scale) / np.pi, median)


def _integers(sample: Sample, low: int, high: int) -> Ranks:
    values = sample.values
    if max(abs(low), abs(high)) * max(sample.eps, 2.0**-52) > 1:  # The dtype does not hold them all.
        return _uniform(Sample(values, max(sample.eps, 2.0**-52)), low, high)
    outside = (values < low) | (values >= high) | (values % 1 != 0)
    return _discrete((values - low) / (high - low), np.array(1 / (high - low)), outside)


def _bernoulli(sample: Sample, probability: Any) -> Ranks:
    hit = sample.values == 1
    mass = np.where(hit, probability, 1 - probability)
    return _discrete(np.where(hit, 1 - probability, 0), mass, (mass == 0) | ~(hit | (sample.values == 0)))


def _geometric(sample: Sample, probability: float) -> Ranks:
    values = sample.values
    survives = (1 - probability) ** (values - 1)
    return _discrete(1 - survives, survives * probability, (values < 1) | (values % 1 != 0))


def _poisson(sample: Sample, rate: Array) -> Ranks:
    values, below, mass = sample.values, np.zeros(rate.shape), np.zeros(rate.shape)
    most = int(min(np.nan_to_num(values).max(), _MOST_EVENTS, 1 / (sample.eps or 1e-9)))
    for count in range(most + 1):
        chance = np.exp((count * np.log(rate) if count else 0) - rate - math.lgamma(count + 1))
        below += chance * (values > count)
        mass += chance * (values == count)
    low, high, impossible = _discrete(
        below, mass, (values < 0) | (values % 1 != 0) | ((rate == 0) & (values > 0))
    )
    return Ranks(low, np.where(values > most, 1, high), impossible)


def _categorical(sample: Sample, weights: Array) -> Ranks:
    outside = (sample.values < 0) | (sample.values >= weights.shape[-1])
    picks = np.where(outside, 0, sample.values).astype(np.intp)
    chances = weights / weights.sum(-1, keepdims=True)
    mass, through = (np.take_along_axis(each, picks, -1) for each in (chances, chances.cumsum(-1)))
    return _discrete(through - mass, mass, outside | (mass == 0))


def _without_replacement(sample: Sample, weights: Array) -> Ranks:
    """Only the first pick of a row has the weights' own law."""
    low, high, impossible = _categorical(sample, weights)
    enough = np.count_nonzero(weights, axis=-1, keepdims=True) >= sample.values.shape[-1]
    return Ranks(low[..., :1], high[..., :1], (impossible & enough) | _repeated(sample.values))


def _permutation(sample: Sample) -> Ranks:
    """A part of a permutation is more even than independent draws are. The whole has one histogram only."""
    low, high, impossible = _integers(sample, 0, sample.values.size)
    half = slice(sample.values.size // 2)
    return Ranks(low[half], high[half], impossible | _repeated(sample.values))


def _repeated(values: Array) -> Array:
    order = np.argsort(values, -1)
    again = np.diff(np.take_along_axis(values, order, -1), prepend=np.nan) == 0
    return np.take_along_axis(again, np.argsort(order, -1), -1)


@functools.cache
def _normal_table() -> tuple[Array, Array]:
    points = np.linspace(-8, 8, 16385)  # Between them a straight line is off by 3e-8 at most.
    return points, np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in points])


def _standard_normal(values: Array) -> Array:
    points, cdf = _normal_table()
    place = (np.clip(np.nan_to_num(values), points[0], points[-2]) - points[0]) / (points[1] - points[0])
    index = place.astype(np.intp)
    ranks: Array = cdf[index] + (cdf[index + 1] - cdf[index]) * (place - index)
    return ranks


LAWS: dict[str, Callable[..., Ranks]] = {
    "uniform": _uniform,
    "normal": _normal,
    "log_normal": _log_normal,
    "exponential": _exponential,
    "cauchy": _cauchy,
    "integers": _integers,
    "bernoulli": _bernoulli,
    "geometric": _geometric,
    "poisson": _poisson,
    "categorical": _categorical,
    "without_replacement": _without_replacement,
    "permutation": _permutation,
}
