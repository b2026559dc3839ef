"""Finds, for each row of one matrix, the row of another that is the same but for noise.

Rows come in runs, such as the tokens of a text. So a few are searched for, and their neighbours try the
neighbours of what those found. That keeps the time about linear in the number of rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.tensors.formats import is_lowest

Matrix = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
Floats = NDArray[np.float64]

_SEARCHED_AT_ONCE = 256
_MOST_IN_VAIN = 64
"""Once so many rows have no partner, the matrices differ, and the search would only be slow."""
_BLOCK = 1 << 20
_NOT_FINITE = 1e18
_EXACT = 1e-6
_OUTLIER = 4
_LEAST_WEIGHT = 0.01


class Match(NamedTuple):
    partners: Indices
    errors: Floats
    """Each row's distance from its partner, over the larger norm or a typical row's."""


def as_rows(values: NDArray[Any], axis: int | None) -> Matrix:
    """With no axis, each element is a row. A mask's values become 0, and a NaN or an Inf a huge number."""
    if np.iscomplexobj(values):
        values = values.real + values.imag / 3
    rows = values.reshape(-1, 1) if axis is None else np.moveaxis(values, axis, -1)
    wide: Any = np.float64 if values.itemsize > 4 else np.float32
    matrix: Matrix = rows.reshape(-1, rows.shape[-1]).astype(wide)
    if not np.abs(matrix).max(initial=0) < _NOT_FINITE:
        matrix[is_lowest(matrix, "bfloat16")] = 0
        np.nan_to_num(matrix, copy=False, nan=_NOT_FINITE, posinf=_NOT_FINITE)
    return matrix


def match(rows: Matrix, pool: Matrix, tolerance: float, guess: Indices | None = None) -> Match:
    """A row keeps its guessed partner unless another is clearly better, since a wrong row has no near one."""
    errors_of = _Errors(rows, pool)
    everyone = np.arange(len(rows))
    partners = np.minimum(everyone, len(pool) - 1) if guess is None else guess.copy()
    errors = errors_of(everyone, partners)

    def offer(chosen: Indices, candidates: Indices) -> None:
        new, old = errors_of(chosen, candidates), errors[chosen]
        better = (new < old) & ((new <= tolerance) | (new < old / 2) | (guess is None))
        partners[chosen[better]], errors[chosen[better]] = candidates[better], new[better]

    searched = np.zeros(len(rows), bool)
    doubtful = np.flatnonzero(errors > min(tolerance, _EXACT))
    while len(doubtful) and np.count_nonzero(errors[searched] > tolerance) < _MOST_IN_VAIN:
        anchors = doubtful[:: -(-len(doubtful) // _SEARCHED_AT_ONCE)]
        offer(anchors, _nearest(rows[anchors], pool))
        searched[anchors] = True
        rest = doubtful[~searched[doubtful]]
        following = np.searchsorted(anchors, rest)
        for anchor in (anchors[following - 1], anchors[np.minimum(following, len(anchors) - 1)]):
            offer(rest, np.clip(partners[anchor] + rest - anchor, 0, len(pool) - 1))
        doubtful = rest[errors[rest] > tolerance]
    return Match(partners, errors)


def in_order(rows: Matrix, others: Matrix) -> Match:
    everyone = np.arange(len(rows))
    return Match(everyone, _Errors(rows, others)(everyone, everyone))


def norms(rows: Matrix) -> Floats:
    lengths: Floats = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return lengths


class _Errors:
    def __init__(self, rows: Matrix, pool: Matrix) -> None:
        channels = norms(rows.T)
        usual = _OUTLIER * float(np.quantile(channels, 0.75))
        if 0 < usual < channels.max():  # A few huge channels would hide what happens to the rest.
            weights = np.clip(usual / np.maximum(channels, usual), _LEAST_WEIGHT, 1).astype(rows.dtype)
            rows, pool = rows * weights, pool * weights
        self._rows, self._pool = rows, pool
        own = norms(rows)
        # A row that is nearly 0 has the absolute error of the others.
        self._own = np.maximum(own, max(float(np.median(own)), float(own.mean()) / 10, 1e-300))
        self._others = norms(pool)

    def __call__(self, chosen: Indices, partners: Indices) -> Floats:
        apart = np.empty(len(chosen))
        step = max(1, _BLOCK // self._rows.shape[1])
        for start in range(0, len(chosen), step):
            part = slice(start, start + step)
            apart[part] = norms(self._rows[chosen[part]] - self._pool[partners[part]])
        errors: Floats = apart / np.maximum(self._own[chosen], self._others[partners])
        return errors


def _nearest(rows: Matrix, pool: Matrix) -> Indices:
    wide = rows.astype(np.float64)
    best, found = np.full(len(rows), np.inf), np.zeros(len(rows), np.intp)
    step = max(1, _BLOCK // max(rows.shape))
    for start in range(0, len(pool), step):
        block = pool[start : start + step].astype(np.float64)
        scores = norms(block) ** 2 - 2 * wide @ block.T
        least = scores.min(1)
        found = np.where(least < best, start + scores.argmin(1), found)
        best = np.minimum(least, best)
    return found
