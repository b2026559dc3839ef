"""How far each element of a result may be from the float64 replay. docs/judging.md has the derivation.

An element's allowance has two parts:
- the rounding of the result, and of the float32 arithmetic behind it, which needs no further replay;
- the rounding of values on the way, which may be much larger than the result. That part is proportional to
  the element's `Scale`, which is measured only for a result that fails without it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.op_class import (
    OpClass,
    class_of,
    normalises_one_element,
    sources_of,
    terms_of,
)
from opscope.hooks.auditing.accuracy.pair import Pair, row_sizes
from opscope.hooks.auditing.accuracy.precision import has_exact_operands, largest_finite
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import MASK_LEVEL, Limits, accumulator_eps, is_mask, limits_of, sum_error

FALSE_ALARM_RATE = 1e-5
"""The chance that a correct result is blamed. An audit of 2,000 results then errs once in 50."""
REPLAYS = 28
"""The most replays from which a composite's sensitivity is estimated."""

_ROUNDING_RMS = 0.2125
"""The root mean square of one rounding's relative error, in eps, over values spread evenly in logarithm."""
_NEAREST = 0.5 + 2**-7  # In eps. A cast may go through float32, and so round twice.
_RESULT_ULPS = 2
"""A result may be an ulp from the nearest value, and be scaled or have a bias added after its rounding."""
_LIBRARY_ULPS = 16
"""The most that OpenCL allows any float32 function, such as `pow` or `erfc`."""
_PARTIAL_ROUNDINGS = 2
"""A 16-bit sum may round its products and the parts that it is split into, but not a running total."""
_LONGEST_UNSPLIT = 256
"""No kernel has a reason to split one sum of so few terms."""
_HIDDEN_ROUNDINGS = 2
"""How many roundings of a composite's kernel each perturbed value of its replay stands for."""
_COORDINATE_ULPS = 4


class Scale(NamedTuple):
    """For each element of a pair, the size of the values whose rounding it inherits."""

    rows: Array
    moves: Sequence[Array] = ()
    """If it is a sensitivity: how the pair's sample moved in each replay, which shows what they share."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """The factors of the terms that make up each element's allowance."""

    relative: float
    absolute: float
    tail: float = 0.0
    """Absolute too, but with no direction: for results near 0 of a formula that rounds at 1."""
    neighbours: float = 0.0
    """Of the size of the element's row: a sum that cancels keeps the error of the sums beside it."""
    of_scale: float = 0.0
    scatter: float = 0.0
    """Of the scale too: the root mean square that many elements' errors may have."""
    ceiling: float = math.inf
    """The most that the scale may excuse."""
    strict: bool = False
    """Whether a NaN or Inf of the replay must be matched."""
    has_steps: bool = False
    """Whether it is a formula of several steps, which may take one Inf from another."""
    tainted: bool = False
    """Whether a NaN or Inf went in, which kernels may spread further than the replay does."""

    @classmethod
    def stated(cls, tolerance: Tolerance) -> Allowance:
        return cls(tolerance.rtol, tolerance.atol, strict=True)

    def of(self, expected: Array, scale: Array | None) -> Array:
        """The allowance of each element of some rows."""
        allowed: Array = np.abs(expected).astype(np.float64, copy=False)
        floor: Array | float = self.absolute + self.tail
        if self.neighbours:
            floor += self.neighbours * row_sizes(allowed, expected)
        allowed *= self.relative
        allowed += floor
        if scale is None:
            return allowed
        # The ceiling was set by the ordinary elements. Independent errors add in quadrature.
        ceiling = np.where(is_mask(expected.real), math.inf, self.ceiling)
        return np.clip(ceiling, allowed, np.hypot(allowed, self.of_scale * scale), out=allowed)

    def wider_by(self, ulps: float, limits: Limits, elements: int, spreads: bool) -> Allowance:
        """With room for a further error of so many ulps of the scale, which has no direction."""
        return replace(
            self,
            tail=self.tail + ulps * limits.smallest_kept,
            neighbours=self.neighbours + spreads * ulps * limits.eps,
            of_scale=self.of_scale + ulps * limits.eps,
            scatter=self.scatter + ulps * limits.eps / multiplier(elements),
        )


def multiplier(elements: int, samples: float = math.inf) -> float:
    """How many standard deviations no error among `elements` exceeds, but at the false-alarm rate.

    The errors are taken as normal. If their deviation was estimated from `samples`, the tail is Student's.
    """
    exponent = 2 * math.log(2 * elements / FALSE_ALARM_RATE)
    return math.sqrt(exponent if math.isinf(samples) else samples * math.expm1(exponent / samples))


def allowance_for(call: OpCall, pair: Pair, traits: Traits, eps: float) -> Allowance:
    """For a result that rounds. `eps` is the call's working precision."""
    limits, op_class = limits_of(pair.dtype), class_of(call, traits)
    assert limits
    strict = traits.pointwise and not call.backward and pair.got.dtype.kind != "c"
    if op_class is OpClass.MOVE:
        return Allowance(_NEAREST * limits.eps, limits.smallest_kept, strict=strict)

    accumulator, terms = accumulator_eps(eps), terms_of(call, traits, pair.got)
    arithmetic = multiplier(pair.got.size) * sum_error(terms, eps) if terms else _LIBRARY_ULPS * accumulator
    if traits.resamples:
        longest = max(max(array.shape, default=1) for array in (pair.got, *sources_of(call)))
        arithmetic += _COORDINATE_ULPS * longest * accumulator
    absolute = _RESULT_ULPS * limits.smallest_kept + _underflow(traits, terms, eps)
    if not terms:
        absolute += arithmetic * _median_size(pair)
    if traits.centres:
        absolute += _RESULT_ULPS * accumulator * _lone_element_scale(call)
    tail = 0.0
    if traits.adds_one:
        one = largest_finite(sources_of(call)[0]) if call.backward else 1.0
        absolute += _LIBRARY_ULPS * accumulator * one
        if not terms and op_class is OpClass.COMPOSITE:
            tail = eps * min(one, largest_finite(pair.sample[1]))

    if op_class is OpClass.SUM:
        scatter = _ROUNDING_RMS * eps * math.sqrt(_partial_roundings(call, pair, traits, terms, eps))
        worst = multiplier(pair.got.size) * scatter
    else:
        deviation = _ROUNDING_RMS * perturbation_eps(call, traits, eps) * math.sqrt(_HIDDEN_ROUNDINGS)
        # An estimate from a few replays may be half of the truth.
        scatter, worst = 2 * deviation, multiplier(pair.got.size, REPLAYS) * deviation
    return Allowance(
        relative=_RESULT_ULPS * max(eps, limits.eps) + arithmetic,
        absolute=absolute,
        tail=tail,
        neighbours=arithmetic if terms else 0.0,
        of_scale=worst + (_RESULT_ULPS * accumulator if op_class is OpClass.POINTWISE else arithmetic),
        scatter=scatter + sum_error(terms, eps),
        strict=strict,
        has_steps=op_class is OpClass.COMPOSITE or not strict,
    )


def perturbation_eps(call: OpCall, traits: Traits, eps: float) -> float:
    """The precision of the values on a call's way. One function of exact operands works in float32."""
    widens = class_of(call, traits) is OpClass.POINTWISE and has_exact_operands(call, eps)
    return accumulator_eps(eps) if widens else eps


def _partial_roundings(call: OpCall, pair: Pair, traits: Traits, terms: float, eps: float) -> int:
    is_one_short_sum = pair.got.size == 1 and terms <= _LONGEST_UNSPLIT and not traits.scatters
    rounds_once = is_one_short_sum and not call.backward and len(call.inputs) <= 2
    rounds_once &= not traits.rounds_products
    return 0 if rounds_once and has_exact_operands(call, eps) else _PARTIAL_ROUNDINGS


def _underflow(traits: Traits, terms: float, eps: float) -> float:
    """The error from terms that are too small for the accumulator."""
    limits = limits_of("float32" if accumulator_eps(eps) > np.finfo(float).eps else "float64")
    assert limits
    lost = terms * limits.smallest_kept
    return math.sqrt(lost) if traits.root_of_squares else lost


def _lone_element_scale(call: OpCall) -> float:
    """A norm scales an element and its mean apart. No perturbation shows that, if the two are the same."""
    if not normalises_one_element(call):
        return 0.0
    factors = (*call.inputs[:2], *(sources_of(call) if call.backward else ()))
    size = math.prod(max(1.0, largest_finite(array)) for array in factors)
    *_, least_variance = 1e-5, *(leaf for leaf in leaves(call.template) if type(leaf) is float and leaf > 0)
    return size / math.sqrt(least_variance)


def _median_size(pair: Pair) -> float:
    sizes = np.abs(pair.sample[1])
    sizes = sizes[sizes < -MASK_LEVEL]
    return float(np.partition(sizes, sizes.size // 2)[sizes.size // 2]) if sizes.size else 0.0
