"""Judges one input's gradient by finite differences: which directions, which steps, and what is proof."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.opinions.finite_differences import (
    Differences,
    Slope,
    random_direction,
    scale_of,
    typical_size,
    within_domain,
)
from opscope.hooks.auditing.results import Evidence, Worst
from opscope.hooks.ops.call import Array, OpCall

_RUNGS = 4
_LARGEST_STEP = 0.25
_CONFIRMING_STEPS = (0.83, 0.71, 0.59, 0.47)
"""Of the step that showed an error. Noise would have to give the same error five times."""


@dataclass(frozen=True, slots=True)
class Discrepancy:
    """A direction along which the forward's slope is not the one that the gradient predicts."""

    direction: Array
    step: float
    measured: float
    predicted: float
    score: float


@dataclass(frozen=True, slots=True)
class GradientCheck:
    score: float | None
    """None if the forward is too noisy for any slope to tell a right gradient from half of it."""
    discrepancy: Discrepancy | None = None


def steps_for(eps: float) -> list[float]:
    """From the step that balances rounding against the stencil's error, down to a few ulps."""
    first = min(0.7 * eps**0.2, _LARGEST_STEP)
    return [float(step) for step in np.geomspace(first, max(8 * eps, 1e-9), _RUNGS)]


def check_gradient(differences: Differences, eps: float, thorough: bool) -> GradientCheck:
    generator, steps = np.random.default_rng(0), steps_for(eps)
    differences.find_parts(steps[0], generator)
    checks = []
    for direction in _directions(differences, generator):
        checks.append(check_direction(differences, direction, steps))
        if checks[-1].discrepancy or (checks[-1].score is not None and not thorough):
            return checks[-1]
    return GradientCheck(max((each.score for each in checks if each.score is not None), default=None))


def check_direction(differences: Differences, direction: Array, steps: list[float]) -> GradientCheck:
    tried: dict[float, Slope] = {}
    for step in steps:
        tried[step] = differences.slope(direction, step)
        if tried[step].smooth:
            break
    step, slope = min(tried.items(), key=lambda item: item[1].tolerance[-1])
    # What stood still at the edge of the domain must stay so at the shorter steps, or their errors differ.
    direction = within_domain(differences.point, step * direction) / step

    suspects = slope.scores > 1
    for share in _CONFIRMING_STEPS:
        if suspects.any():
            suspects &= _same_error(slope, differences.slope(direction, step * share))
    if suspects.any():
        part = int(np.argmax(np.where(suspects, slope.scores, 0)))
        if part < differences.parts:
            chosen = np.arange(differences.parts)[:, None] == part
            direction = (direction.reshape(differences.parts, -1) * chosen).reshape(direction.shape)
        figures = float(slope.measured[part]), float(slope.predicted[part]), float(slope.scores[part])
        return GradientCheck(None, Discrepancy(direction, step, *figures))
    signal = max(abs(slope.predicted[-1]), slope.terms)
    resolved = slope.tolerance[-1] < signal / 2 or not signal
    return GradientCheck(min(float(slope.scores.max()), 1.0) if resolved else None)


def is_stepwise(differences: Differences, step: float) -> bool:
    """Whether the forward is flat, or has the gradient's slope only over a long step, as a quantiser has."""
    near, far = (differences.slope(_uphill(differences), each) for each in (step, _LARGEST_STEP))
    near_error, far_error = (abs(each.measured[-1] / each.predicted[-1] - 1) for each in (near, far))
    return bool(near.predicted[-1] and (not near.terms or near_error > max(3 * far_error, 1 / 4)))


def fault_of(
    discrepancy: Discrepancy, differences: Differences, call: OpCall, position: int, got: Array
) -> Fault:
    """Names the element that shows the discrepancy best, if the forward is precise enough to show one."""
    message = f"the gradient of input {position} is not the derivative of the op's own forward"
    direction = _narrowed(differences, discrepancy)
    slope = differences.slope(direction, discrepancy.step)
    if slope.scores[-1] <= 1 or got.dtype.kind == "c":
        slopes = (
            f"it predicts {discrepancy.predicted:.4g}, and finite differences give {discrepancy.measured:.4g}"
        )
        return Fault("wrong", f"{message}: along one direction {slopes}", excess=discrepancy.score)
    index = tuple(map(int, np.unravel_index(np.argmax(np.abs(direction)), direction.shape)))
    expected, allowance = differences.gradient.copy(), np.full(got.shape, np.inf)
    expected[index] = slope.measured[-1] / direction[index]
    allowance[index] = slope.tolerance[-1] / abs(direction[index])
    figures = float(got[index]), float(expected[index]), float(allowance[index])
    return Fault(
        "wrong",
        f"{message}, by finite differences",
        Worst("grad_input", position, index, *figures),
        max(discrepancy.score, float(slope.scores[-1])),
        Evidence(call, expected, allowance),
    )


def _directions(differences: Differences, generator: np.random.Generator) -> Iterator[Array]:
    """A random direction sees any error. The others add up a common one, which 16 bits need."""
    point, gradient = differences.point, differences.gradient
    yield random_direction(point, generator)
    yield _uphill(differences)  # A wrong factor.
    if point.ndim:  # The terms that a norm's backward has for its variance and for its mean.
        finite = np.where(np.isfinite(point), point, 0)
        # No element moves over half way to 0, where a root or a logarithm has no slope.
        level = np.minimum(typical_size(finite), np.abs(finite) / 2 / _LARGEST_STEP)
        for along in (finite, level):
            yield along * np.where((along * gradient).sum(-1, keepdims=True) < 0, -1, 1)


def _same_error(first: Slope, second: Slope) -> Array:
    errors = first.measured - first.predicted, second.measured - second.predicted
    same: Array = (second.scores > 0.5) & (np.abs(errors[0] - errors[1]) < np.abs(errors[0]) / 3)
    return same


def _uphill(differences: Differences) -> Array:
    return np.asarray(np.where(differences.gradient < 0, -1, 1) * scale_of(differences.point))


def _narrowed(differences: Differences, discrepancy: Discrepancy) -> Array:
    """The direction with all but one element held still, by halving."""
    direction = discrepancy.direction
    while (moving := np.flatnonzero(direction)).size > 1:
        early = np.arange(direction.size).reshape(direction.shape) < moving[moving.size // 2]
        halves = direction * early, direction * ~early
        direction = max(halves, key=lambda half: differences.slope(half, discrepancy.step).scores[-1])
    return direction
