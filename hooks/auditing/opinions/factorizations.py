"""Judges a matrix factorization by its residual and its structure, since its factors are not unique."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.frameworks.opinions import Factorization, Structure
from opscope.hooks.ops.call import Array

_LEAST_EPS = 16
_EPS_PER_ROW = 2
"""A backward-stable method's residual is a small multiple of n eps. LAPACK's own tests allow 15 n eps."""


def judge_factorization(factorization: Factorization, eps: float, size: int) -> Judgement:
    """`size` is the longer side of the matrix."""
    allowed = (_LEAST_EPS + _EPS_PER_ROW * size) * eps
    error, message = max(_errors(factorization), key=lambda each: each[0])
    score = min(error / allowed, HIGHEST_SCORE)
    if score <= 1:
        return Judgement(score)
    if score == HIGHEST_SCORE:
        return Judgement(score, fault=Fault("wrong", message))
    message += f": the relative error is {error:.3g}, and rounding explains {allowed:.3g}"
    return Judgement(score, fault=Fault("wrong", message, excess=score))


def _errors(factorization: Factorization) -> Iterator[tuple[float, str]]:
    for name, factor, structure in factorization.structures:
        yield _deviation(factor, structure), f"{name} is not {structure.value}"
    if sides := [side for side in (factorization.left, factorization.right) if side]:
        residual = _norm(_product(sides[0]) - _product(sides[1]))
        if factorization.grows:
            sides = [[np.abs(factor) for factor in side] for side in sides]
        scale = np.maximum(*(_norm(_product(side)) for side in sides))
        if len(factorization.left) > 1 and not factorization.grows:  # That product may cancel.
            scale = np.maximum(
                scale, _norm(factorization.left[0]) * np.abs(factorization.left[1]).max((-2, -1))
            )
        relative = residual / np.maximum(scale, np.finfo(np.float32).tiny)
        yield float(relative.max()), f"its results do not satisfy {factorization.equation}"


def _deviation(factor: Array, structure: Structure) -> float:
    """How far the factor is from having the structure: relative to 1, or infinite if that must be exact."""
    if structure is Structure.ORTHONORMAL:
        return float(np.abs(factor.conj().swapaxes(-1, -2) @ factor - np.eye(factor.shape[-1])).max())
    if structure is Structure.UNIT_COLUMNS:
        return float(np.abs(np.linalg.norm(factor, axis=-2) - 1).max())
    if structure is Structure.BOUNDED:  # A complex pivot is chosen by |real| + |imaginary|.
        return max(float(np.abs(factor).max()) - (2**0.5 if factor.dtype.kind == "c" else 1), 0.0)
    return 0.0 if _holds(factor, structure) else np.inf


def _holds(factor: Array, structure: Structure) -> bool:
    if structure is Structure.UPPER:
        return not np.tril(factor, -1).any()
    if structure is Structure.UNIT_LOWER:
        return bool((np.triu(factor) == np.eye(*factor.shape[-2:])).all())
    if structure is Structure.PERMUTATION:
        return bool(np.isin(factor, (0, 1)).all() and all((factor.sum(axis) == 1).all() for axis in (-1, -2)))
    if structure is Structure.DESCENDING:
        return bool((np.diff(factor) <= 0).all() and (factor >= 0).all())
    return bool((np.diff(factor) >= 0).all())


def _product(factors: Sequence[Array]) -> Array:
    return functools.reduce(np.matmul, factors)


def _norm(matrices: Array) -> Array:
    norms: Array = np.linalg.norm(matrices, axis=(-2, -1))
    return norms
