"""Judges a random op by the distribution of its results, and by their independence.

Each test counts the draws that do something whose probability is known. Chernoff's bound, which holds for
any number of draws, limits the chance of a count, and the tests share one false-alarm rate between them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.opinions.laws import LAWS, Ranks, Sample
from opscope.hooks.frameworks.opinions import Draw
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.traits import RANDOM
from opscope.hooks.tensors.formats import FLOAT32_EPS, eps_of

FALSE_ALARM_RATE = 1e-9
"""For each call of a correct op."""
TOO_FEW = "it drew too few numbers to test"

_FEWEST = 100
_MOST = 1 << 18
_TAILS = 2.0 ** np.arange(-14, -4)
_EDGES = np.concatenate([[0], _TAILS, np.arange(1, 16) / 16, 1 - _TAILS[::-1], [1]])
_LAGS = (*(2**power for power in range(17)), 3)
_TESTS = 2 * (math.comb(len(_EDGES), 2) + len(_LAGS) + 2)  # Each count may be too high or too low.
_WHOLE = ("categorical", "without_replacement", "permutation")


def judge_draws(draw: Draw, results: Array, subject: str = "its results") -> Judgement:
    if results.dtype.kind == "c" or results.dtype.names or not results.size:
        return Judgement(reason=RANDOM, detail="" if results.size else TOO_FEW)
    parameters, eps, row = draw.parameters, eps_of(results.dtype), results.shape[-1] if results.ndim else 1
    if draw.law not in _WHOLE:
        parameters = tuple(_ends(p, results.shape) if np.ndim(p) else p for p in parameters)
        results = _ends(results, results.shape)
    values = results.astype(np.float64)
    ranks = LAWS[draw.law](Sample(values, eps), *parameters)
    law = draw.law.replace("_", " ") + _described(draw)
    if ranks.impossible.any():
        count, example = np.count_nonzero(ranks.impossible), values[ranks.impossible].flat[0]
        message = f"{count:,} of {subject}, such as {example:g}, cannot come from {law}"
        return Judgement(HIGHEST_SCORE, fault=Fault("wrong", message))
    if ranks.low.size < _FEWEST or _is_degenerate(draw):
        return Judgement(reason=RANDOM, detail=TOO_FEW)
    # A kernel may draw from as few bits as its dtype has, so a probability is only that precise.
    slack = max(eps, FLOAT32_EPS)
    surprise, evidence = max(*_histogram(ranks, slack), *_neighbours(ranks, slack, row))
    score = math.sqrt(surprise / math.log(_TESTS / FALSE_ALARM_RATE))
    if score <= 1:
        return Judgement(score)
    return Judgement(score, fault=Fault("wrong", f"{subject} do not follow {law}: {evidence}", excess=score))


def _histogram(ranks: Ranks, slack: float) -> Iterator[tuple[float, str]]:
    """Tests the share of the draws between every two edges."""
    low, high = np.sort(ranks.low, axis=None), np.sort(ranks.high, axis=None)
    maybe_below, surely_below = np.searchsorted(low, _EDGES), np.searchsorted(high, _EDGES)
    maybe_below[[0, -1]] = surely_below[[0, -1]] = 0, low.size
    first, last = np.triu_indices(len(_EDGES), 1)
    widths = _EDGES[last] - _EDGES[first]
    fewest = np.maximum(surely_below[last] - maybe_below[first], 0) / low.size
    shares = np.clip(widths, fewest, (maybe_below[last] - surely_below[first]) / low.size)
    surprises = _surprise(shares, widths, slack, low.size)
    worst = int(np.argmax(surprises))
    between = f"between the quantiles {_EDGES[first[worst]]:.4g} and {_EDGES[last[worst]]:.4g}"
    yield float(surprises[worst]), f"{shares[worst]:.2%} lie {between}, where {widths[worst]:.2%} should"


def _neighbours(ranks: Ranks, slack: float, row: int) -> Iterator[tuple[float, str]]:
    """Tests how often two draws a fixed distance apart lie on the same side of the median."""
    above = (ranks.low + ranks.high > 1).reshape(-1)
    slack += 2 * (np.mean(above) - 0.5) ** 2  # That the sides are uneven is the histogram's to say.
    for lag in {*_LAGS, row, above.size // 2}:
        if lag < above.size:
            share = np.mean(above[lag:] == above[:-lag])
            surprise = float(_surprise(share, np.array(0.5), slack, above.size - lag))
            yield surprise, f"draws {lag:,} apart lie on the same side of the median {share:.1%} of the time"


def _surprise(share: Array, probability: Array, slack: float, count: int) -> Array:
    """Minus the logarithm of Chernoff's bound on the chance of a share this far from its probability."""
    nearest = np.clip(share, probability - slack, probability + slack)
    divergence = sum(
        np.where(seen > 0, seen * np.log(seen / due), 0)
        for seen, due in ((share, nearest), (1 - share, 1 - nearest))
    )
    surprise: Array = count * np.maximum(divergence, 0)
    return surprise


def _ends(array: Array, shape: tuple[int, ...]) -> Array:
    """The first and the last elements, flat. Neighbours stay neighbours."""
    flat = np.broadcast_to(array, shape).flat
    return flat[:] if len(flat) <= _MOST else np.concatenate([flat[: _MOST // 2], flat[-_MOST // 2 :]])


def _is_degenerate(draw: Draw) -> bool:
    """Whether a law with no spread, such as a normal one with a deviation of 0, leaves nothing to rank."""
    if draw.law == "uniform":
        return bool(draw.parameters[0] == draw.parameters[1])
    return draw.law == "normal" and not np.all(np.isfinite(draw.parameters[1]) & (draw.parameters[1] > 0))


def _described(draw: Draw) -> str:
    if not draw.parameters or any(np.ndim(parameter) for parameter in draw.parameters):
        return ""
    return f"({', '.join(f'{float(parameter):g}' for parameter in draw.parameters)})"
