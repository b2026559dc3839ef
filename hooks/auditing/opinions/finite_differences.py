"""Measures a forward's slope along a direction, beside the slope that a gradient predicts.

With weights `g` on the outputs `y`, moving an input by `d` changes `g·y` by `gradient·d`. The forward is
evaluated at five points of that line. The odd part of its values gives the slope. The fourth difference,
which is 0 for a smooth function, gives the rounding noise and the kinks, so each slope has its own tolerance.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.formats import eps_of, is_mask

Evaluate = Callable[[Array], Sequence[Array]]
"""The outputs that have a weight, for a value of the one input that moves."""

FORMULA_ERROR = 1e-4
"""How far a right formula may be off in any dtype, as with a short constant or an `eps` in a divisor."""

_SIGMAS = 5.0
_NOISE_PER_ROUGHNESS = (130 / 36 / 70) ** 0.5  # The norms of the two stencils' coefficients.
_NOISE_PER_EPS = 0.85  # The slope's stencil, on values that were each rounded about four times.
_KINK_EPS = 4.0  # Rounding alone gives a fourth difference of about 3 eps.
_MOST_CURVATURE = 0.3


class Slope(NamedTuple):
    """Changes of `g·y` per unit of step: one for each independent part of the op, and last their total."""

    measured: Array
    predicted: Array
    tolerance: Array
    """Infinite where the forward is too far from a straight line to tell."""
    terms: float
    """The sum of the sizes of the total's terms. It is 0 if no output moved."""
    roughness: float
    """The same of the fourth differences. A kink at the point itself keeps it up at every step."""
    smooth: bool
    """Whether rounding is all that limits it, so that a smaller step would be no better."""

    @property
    def scores(self) -> Array:
        """Each error as a multiple of its tolerance."""
        scores: Array = np.nan_to_num(np.abs(self.measured - self.predicted) / self.tolerance)
        return scores


class Differences:
    """One input of one call. Directions are real arrays in the shape of `point`."""

    def __init__(
        self, evaluate: Evaluate, value: Array, gradient: Array, weights: Sequence[Array], eps: float
    ) -> None:
        """`eps` is the coarsest rounding in the forward and in `gradient`."""
        self._evaluate, self._value, self._eps = evaluate, value, eps
        self.point, self.gradient = as_real(value), as_real(gradient)
        self._movable = np.isfinite(self.point) & np.isfinite(self.gradient)
        self.gradient[~self._movable] = 0
        outputs = evaluate(value)
        self._outputs = [as_real(output) for output in outputs]
        self._output_eps = max(eps_of(output.dtype) for output in outputs)
        self._weights = [as_real(weight) for weight in weights]
        self.parts = 1
        """Into how many runs of the input and of each output the op falls apart. See `find_parts`."""

    def find_parts(self, step: float, generator: np.random.Generator) -> None:
        """Learns whether the op works element by element, or row by row. Each part then gets a test."""
        shape = self._value.shape
        for axes in range(len(shape), 0, -1):
            count = int(np.prod(shape[:axes]))
            if count < 4 or any(output.shape[:axes] != shape[:axes] for output in self._outputs):
                continue
            still = generator.permutation(count) < count // 2
            # Each half moves in turn, since one element may tie all together, as a tensor's maximum does.
            if all(self._moves_alone(half, step, generator) for half in (~still, still)):
                self.parts = count
                return

    def _moves_alone(self, moving: Array, step: float, generator: np.random.Generator) -> bool:
        """Whether moving these parts of the input changes the same parts of the outputs, and no others."""
        count = moving.size
        direction = scale_of(self.point).reshape(count, -1) * moving[:, None]
        direction *= generator.uniform(0.5, 1, direction.shape)
        _, outputs = self._at(within_domain(self.point, step * direction.reshape(self.point.shape)))
        changed = (_in_parts(outputs, count) != _in_parts(self._outputs, count)).any(1)
        return bool(not changed[~moving].any() and np.count_nonzero(changed) > count / 8)

    def slope(self, direction: Array, step: float) -> Slope:
        direction = within_domain(self.point, np.where(self._movable, step * direction, 0))
        points, results = zip(*(self._at(t * direction) for t in (-1, -0.5, 0.5, 1)), strict=True)
        centre, weights = _in_parts(self._outputs, self.parts), _in_parts(self._weights, self.parts)
        counts = np.isfinite(centre) & np.isfinite(weights) & (weights != 0)
        low, below, above, high = (
            np.where(counts, weights * (_in_parts(outputs, self.parts) - centre), 0) for outputs in results
        )
        change = _odd_part(low, below, above, high)
        curvature = (high - low) - 2 * (above - below)
        roughness = np.abs(4 * (above + below) - (high + low))
        sizes = np.where(counts, np.abs(weights) * (np.abs(centre) + typical_size(centre[counts]) / 2), 0)
        moved = np.where(self._movable, _odd_part(*points), 0)
        predicted = (self.gradient * moved).reshape(self.parts, -1)

        # The outputs are rounded, and the inputs may be, as when they are scaled first.
        least_noise = _NOISE_PER_EPS * np.maximum(
            self._output_eps * _norms(sizes), self._eps * _norms(predicted) / step / 2
        )
        noise = _NOISE_PER_ROUGHNESS * _norms(roughness)
        # A kernel may round more coarsely inside than its dtypes show, as with TF32.
        coarseness = float(np.fmax(1, noise[-1] / least_noise[-1]))
        # A direction that was chosen by the gradient adds up the gradient's rounding errors, all one way.
        terms = step * _sums(sizes) + _sums(np.abs(change)) + _sums(np.abs(predicted))
        kinks = _sums(np.where(roughness > _KINK_EPS * self._output_eps * sizes * coarseness, roughness, 0))
        tolerance = (
            _SIGMAS * np.maximum(noise, least_noise * coarseness)
            + kinks
            + np.abs(_sums(curvature)) / 2
            + self._eps * terms
            + FORMULA_ERROR * np.abs(_sums(predicted))
        )
        straight = _norms(curvature) <= _MOST_CURVATURE * _norms(change) + _SIGMAS * least_noise
        straight &= _sums((weights != 0) & ~counts) == 0  # A weight on an Inf has no slope.
        return Slope(
            _sums(change) / step,
            _sums(predicted) / step,
            np.where(straight & np.isfinite(tolerance), tolerance / step, np.inf),
            float(np.abs(change).sum() / step),
            float(roughness.sum() / step),
            smooth=bool(straight[-1] and coarseness < 2 and kinks[-1] <= _SIGMAS * least_noise[-1]),
        )

    def _at(self, shift: Array) -> tuple[Array, list[Array]]:
        """The point as its dtype holds it, and the outputs there."""
        value = shifted(self._value, shift)
        return as_real(value), [as_real(output) for output in self._evaluate(value)]


def as_real(array: Array) -> Array:
    """A float64 copy. A complex element becomes two, on a last axis."""
    wide = widened(array)
    return np.stack([wide.real, wide.imag], -1) if wide.dtype.kind == "c" else wide.astype(float, copy=False)


def shifted(value: Array, shift: Array) -> Array:
    """`value` plus a shift in the form of `as_real`, in the same dtype and layout."""
    result = np.empty_like(value)
    result[...] = widened(value) + (shift[..., 0] + 1j * shift[..., 1] if value.dtype.kind == "c" else shift)
    return result


def scale_of(point: Array) -> Array:
    """How far each element moves in a step of 1: by its own size, which keeps its sign, or a typical one."""
    # A mask stays. A step of its size would turn a row that is all masked from even to one-hot.
    sizes = np.where(np.isfinite(point) & ~is_mask(point), np.abs(point), 0)
    return np.where(point == 0, typical_size(sizes[sizes > 0]) or 1.0, sizes)


def random_direction(point: Array, generator: np.random.Generator) -> Array:
    direction: Array = generator.uniform(0.5, 1, point.shape) * generator.choice([-1, 1], point.shape)
    return np.asarray(direction * scale_of(point))


def random_shift(point: Array, step: float, generator: np.random.Generator) -> Array:
    return within_domain(point, step * random_direction(point, generator))


def within_domain(point: Array, shift: Array) -> Array:
    """Drops the moves that may leave the op's domain. A kernel that asserts it would take the device down."""
    lowest, highest = np.nanmin(point), np.nanmax(point)
    reach = np.abs(shift)
    outside = np.zeros(point.shape, bool)
    if lowest == highest and point.size > 1:  # A parameter as it was initialised.
        return np.asarray(shift)
    if lowest >= 0 and highest > 0:
        outside |= point < reach
    if lowest >= -1 and highest <= 1 and point.size > 1:
        outside |= np.abs(point) + reach > 1
    return np.where(outside, 0, shift)


def typical_size(values: Array) -> float:
    """The median, which a few huge values do not sway."""
    sample = np.abs(values.reshape(-1)[:: max(1, values.size // 4096)])
    return float(np.median(sample)) if sample.size else 0.0


def _odd_part(low: Array, below: Array, above: Array, high: Array) -> Array:
    """The change over one whole step, with no error from terms up to the fourth power."""
    change: Array = (8 * (above - below) - (high - low)) / 6
    return change


def _in_parts(arrays: Sequence[Array], parts: int) -> Array:
    return np.concatenate([array.reshape(parts, -1) for array in arrays], axis=1)


def _sums(parts: Array) -> Array:
    sums = parts.sum(1)
    return np.append(sums, sums.sum())


def _norms(parts: Array) -> Array:
    norms: Array = np.sqrt(_sums(parts**2))
    return norms
