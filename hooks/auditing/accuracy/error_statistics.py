"""Faults that no single element proves.

In 16 bits one rounding is so coarse that a kernel can be wrong by less everywhere. Rounding errors are
small on average and have no direction, so many elements together still show it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.allowance import Allowance, Scale, multiplier
from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.formats import eps_of, is_mask

_FEWEST = 8
_ALL = slice(None)
_BIAS_ULPS = 0.6  # A constant that is rounded to the dtype, such as a scale, is off by up to half an ulp.
_LARGEST_SHARE = 4
"""In the scatter, no element counts for more than this many units, so that none decides alone."""
_INTERVAL = 48
"""How many distinct inputs make up one interval of a function's domain."""
_CLEAR_OF_TAIL = 8
"""Results within this many tails of 0 have so few possible values that their errors are not independent."""
_FEWEST_TRUNCATED = 48


class Pattern(NamedTuple):
    score: float
    message: str


NO_PATTERN = Pattern(0.0, "")


class _Sample(NamedTuple):
    errors: Array
    expected: Array
    ulp: Array
    """One ulp of each element, with what else is excused in any case."""
    noise: Array
    """`ulp`, and what is excused only if it has no direction."""
    scale: Array
    moves: list[Array]


def pattern_of(
    pair: Pair, allowance: Allowance, eps: float, scale: Scale | None, argument: Array | None
) -> Pattern:
    """The most suspect pattern in a pair's errors. `argument` is the input of a function of one variable."""
    got, expected = pair.sample
    if got.dtype.kind == "c" or not (np.abs(got - expected) > eps / 2 * np.abs(expected)).any():
        return NO_PATTERN
    usable = np.isfinite(got) & np.isfinite(expected) & (expected != 0) & ~is_mask(expected)
    # Equal values round alike, so they count once.
    chosen = np.flatnonzero(usable)[np.unique(expected[usable], return_index=True)[1]]
    if chosen.size < _FEWEST:
        return NO_PATTERN
    got, expected = got[chosen], expected[chosen]
    size = np.abs(expected)
    scales = pair.sampled(pair.from_rows(scale.rows))[chosen] if scale else np.zeros(chosen.size)
    ulp = eps * size + allowance.absolute + allowance.neighbours * np.median(size)
    moves = [move[chosen] for move in scale.moves] if scale else []
    sample = _Sample(got - expected, expected, ulp, ulp + allowance.tail, scales, moves)
    patterns = [_bias(sample, eps, pair.role == "grad_input"), _scatter(sample, allowance.scatter)]
    if scale and not moves:
        # Where a sum has cancelled, the rounding of its partial sums stands clear of that of its result.
        patterns.append(_scatter(sample, allowance.scatter, allowance.scatter * scales > sample.noise))
    if eps == eps_of(pair.dtype):
        patterns.append(_truncation(sample, eps))
    if argument is not None:
        patterns.append(_local_bias(sample, pair.sampled(argument)[chosen], eps, allowance.tail))
    return max(patterns)


def _bias(sample: _Sample, eps: float, backward: bool) -> Pattern:
    """Whether the results are scaled, by more than rounding the values that they share explains."""
    errors, expected, ulp, noise, scale, moves = sample
    weights = expected / (noise**2 + (eps / 2 * scale) ** 2)
    total = weights @ expected
    if total < errors.size:  # The results have cancelled to less than their noise, in the replay too.
        return NO_PATTERN
    bias = weights @ errors / total
    # A backward formula amplifies whatever bias its saved forward results are allowed.
    systematic = np.abs(weights) @ (np.maximum(ulp, eps * scale) if backward else ulp) / total
    chance = np.linalg.norm(weights * (errors - bias * expected)) / total
    shared = np.sqrt(np.mean([(weights @ move / total) ** 2 for move in moves])) if moves else 0.0
    limit = _BIAS_ULPS * systematic + multiplier(1, errors.size - 1) * chance + 2 * shared
    return Pattern(float(abs(bias) / limit), f"is {_too_far(bias)} on average")


def _local_bias(sample: _Sample, arguments: Array, eps: float, tail: float) -> Pattern:
    """Whether the results are off together in some interval of the domain, as another formula's are."""
    errors, expected, ulp, _, scale, _ = sample
    clear = np.flatnonzero(np.abs(expected) > _CLEAR_OF_TAIL * tail)
    count = clear.size // _INTERVAL
    if not count:
        return NO_PATTERN
    ordered = clear[np.argsort(arguments[clear])]
    intervals = ordered[
        np.linspace(0, clear.size - _INTERVAL, count).astype(int)[:, None] + np.arange(_INTERVAL)
    ]
    # Neighbouring inputs share the rounding of a constant, or of an intermediate value that barely changes.
    systematic = np.maximum(ulp, eps / 2 * scale)
    relative = (errors * np.sign(expected) / systematic)[intervals]
    chance = relative.std(1) / np.sqrt(_INTERVAL)
    scores = np.abs(relative.mean(1)) / (1 + multiplier(count) * chance)
    worst = intervals[scores.argmax()]
    where = f"for inputs from {arguments[worst[0]]:.3g} to {arguments[worst[-1]]:.3g}"
    return Pattern(float(scores.max()), f"is {_too_far(np.mean(errors[worst] / expected[worst]))} {where}")


def _scatter(sample: _Sample, of_scale: float, among: Array | slice = _ALL) -> Pattern:
    """Whether the errors are larger than rounding's on the whole, as a narrow accumulator makes them."""
    ratios = (sample.errors / np.maximum(sample.noise, of_scale * sample.scale))[among]
    if ratios.size < _FEWEST:
        return NO_PATTERN
    size = np.sqrt(np.mean(np.minimum(ratios**2, _LARGEST_SHARE**2)))
    score = size / (1 + multiplier(1) / np.sqrt(2 * ratios.size))
    return Pattern(float(score), "has more error throughout than rounding explains")


def _truncation(sample: _Sample, eps: float) -> Pattern:
    """Whether results that lie just below a value of the dtype are never rounded up to it.

    A factor that was rounded down has that effect too. But it takes other results below their floor, or, if
    it is nearly a power of two, drops about as much from each.
    """
    errors, expected, *_ = sample
    spacing = eps * 2 ** np.floor(np.log2(np.abs(expected)))
    fell = -errors * np.sign(expected) / spacing
    dropped = np.mod(np.abs(expected) / spacing, 1)
    due_up = (dropped > 0.6) & (dropped < 0.95)
    floored = np.abs(fell - dropped)[(dropped > 0.02) & (dropped < 0.98)] < 0.01
    if np.count_nonzero(due_up) < _FEWEST_TRUNCATED or floored.mean() < 0.98:
        return NO_PATTERN
    if min(np.mean(dropped < 0.2), np.mean(dropped > 0.8)) < 0.05:
        return NO_PATTERN
    return Pattern(2 * float(fell[due_up].max()), "is truncated toward zero instead of rounded to nearest")


def _too_far(bias: float) -> str:
    return f"{abs(bias) * 100:.3g}% too {'large' if bias > 0 else 'small'}"
