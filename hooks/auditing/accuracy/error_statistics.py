"""Faults that no single element proves.

In 16 bits one rounding is so coarse that a kernel can be wrong by less everywhere. Rounding errors are
small on average and have no direction, so many elements together still show it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.allowance import Allowance
from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.formats import MASK_LEVEL, eps_of

_FEWEST = 8
_BIAS_STEPS = 0.6  # A constant that is rounded to the dtype, such as a scale, is off by up to half a step.
_SCATTER_SPREADS = 1.5
_STANDARD_ERRORS = 4.0
_FEWEST_TRUNCATED = 48


class Pattern(NamedTuple):
    score: float
    message: str


class _Sample(NamedTuple):
    errors: Array
    expected: Array
    step: Array
    """One rounding step of each element, with what else is excused in any case."""
    noise: Array
    """`step`, and what is excused only if it has no direction."""
    spread: Array
    moves: list[Array]


def pattern_of(pair: Pair, allowance: Allowance, eps: float, moves: Sequence[Array] = ()) -> Pattern:
    """The most suspect pattern in a pair's errors. `moves` are those of its sample under jitter."""
    got, expected = pair.sample
    usable = np.isfinite(got) & np.isfinite(expected) & (expected != 0) & (expected > MASK_LEVEL)
    # Equal values round alike, so they count once.
    chosen = np.flatnonzero(usable)[np.unique(expected[usable], return_index=True)[1]]
    if chosen.size < _FEWEST or got.dtype.kind == "c":
        return Pattern(0.0, "")
    got, expected, moves = got[chosen], expected[chosen], [move[chosen] for move in moves]
    size = np.abs(expected)
    step = eps * size + allowance.absolute + allowance.neighbours * np.median(size)
    spread = np.sqrt(np.mean(np.square(moves), axis=0)) if moves else np.zeros(1)
    if allowance.neighbours and len(moves) < 8:
        spread = np.maximum(spread, np.median(spread))
    sample = _Sample(got - expected, expected, step, step + allowance.tail, spread, moves)
    patterns = [_bias(sample, pair.role == "grad_input"), _scatter(sample, allowance.slack)]
    if eps == eps_of(pair.dtype):
        patterns.append(_truncation(sample, eps))
    return max(patterns)


def _bias(sample: _Sample, backward: bool) -> Pattern:
    """Whether the results are scaled, by more than rounding the values that they share explains."""
    errors, expected, step, noise, spread, moves = sample
    weights = expected / (noise**2 + spread**2)
    total = weights @ expected
    scale = weights @ errors / total
    # A backward formula amplifies whatever bias its saved forward results are allowed.
    systematic = np.abs(weights) @ (np.maximum(step, 1.5 * spread) if backward else step) / total
    chance = np.linalg.norm(weights * (errors - scale * expected)) / total
    shared = np.sqrt(np.mean([(weights @ move / total) ** 2 for move in moves])) if moves else 0.0
    limit = _BIAS_STEPS * systematic + _STANDARD_ERRORS * chance + 2 * shared
    direction = "large" if scale > 0 else "small"
    return Pattern(float(abs(scale) / limit), f"is {abs(scale) * 100:.3g}% too {direction} on average")


def _scatter(sample: _Sample, slack: float) -> Pattern:
    """Whether the errors are larger than rounding's on the whole, as a narrow accumulator makes them."""
    errors, _, _, noise, spread, _ = sample
    unit = np.maximum(noise, _SCATTER_SPREADS * slack * spread)
    # One element's spread is known only roughly, so no element may decide alone.
    size = np.sqrt(np.mean(np.minimum((errors / unit) ** 2, 16)))
    score = size / (1 + _STANDARD_ERRORS / np.sqrt(2 * errors.size))
    return Pattern(float(score), "has more error throughout than rounding explains")


def _truncation(sample: _Sample, eps: float) -> Pattern:
    """Whether results that lie just below a value of the dtype are never rounded up to it."""
    errors, expected, *_ = sample
    spacing = eps * 2 ** np.floor(np.log2(np.abs(expected)))
    fell = -errors * np.sign(expected) / spacing
    dropped = np.mod(np.abs(expected) / spacing, 1)
    due_up = (dropped > 0.6) & (dropped < 0.95)
    if np.count_nonzero(due_up) < _FEWEST_TRUNCATED or np.mean(np.abs(fell - dropped)[due_up] < 0.01) < 0.95:
        return Pattern(0.0, "")
    return Pattern(2 * float(fell[due_up].max()), "is truncated toward zero instead of rounded to nearest")
