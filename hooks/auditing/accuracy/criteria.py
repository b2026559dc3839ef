"""The test of one result: exact, by a tolerance that a user stated, or by the judge's own allowance."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.accuracy.allowance import Allowance, Scale, allowance_for
from opscope.hooks.auditing.accuracy.deviations import Deviation, covers
from opscope.hooks.auditing.accuracy.error_statistics import NO_PATTERN, Pattern, pattern_of
from opscope.hooks.auditing.accuracy.errors import error_ratios, errors_of
from opscope.hooks.auditing.accuracy.op_class import OpClass, class_of, terms_of
from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import largest_finite, widened
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Evidence
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS, limits_of

HIGHEST_SCORE = 1e12
"""The score of what has no measure, such as a wrong integer or a NaN."""
_HOPELESS = 20
"""No further estimate of the scale brings so many allowances down to one."""


class Criterion(ABC):
    pair: Pair
    score: float
    """The error as a multiple of what is allowed."""
    nonfinite = False
    """Whether the result holds a NaN or Inf."""

    @abstractmethod
    def fault(self, call: OpCall) -> Fault:
        """Explains a score above 1."""


class ExactCriterion(Criterion):
    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self._differs = np.asarray(pair.got != pair.expected)
        self.score = math.inf if self._differs.any() else 0.0

    def excuse(self, elements: Array) -> None:
        self._differs &= ~elements
        self.score = math.inf if self._differs.any() else 0.0

    def fault(self, call: OpCall) -> Fault:
        pair = self.pair
        message = f"{pair.name} must be exact, and differs in {_share(np.count_nonzero(self._differs), pair)}"
        evidence = Evidence(call, np.where(self._differs, pair.expected, pair.got), np.zeros(()))
        return Fault("wrong", message, pair.worst(self._differs), evidence=evidence)


class _AllowanceCriterion(Criterion):
    _allowance: Allowance
    _scale: Scale | None = None

    @property
    def _scale_rows(self) -> Array | None:
        return self._scale.rows if self._scale else None

    def fault(self, call: OpCall) -> Fault:
        pair = self.pair
        expected = pair.rows(pair.expected)
        allowed = self._allowance.of(expected, self._scale_rows)
        ratios = pair.from_rows(
            error_ratios(pair.rows(pair.got), expected, allowed, self._allowance, pair.dtype)
        )
        allowed = np.nan_to_num(pair.from_rows(allowed), posinf=0)
        worst = pair.worst(ratios, allowed)
        evidence = Evidence(call, pair.expected, allowed)
        if math.isfinite(worst.expected) and not math.isfinite(worst.got):
            where = _share(np.count_nonzero(np.isinf(ratios)), pair)
            message = f"{pair.name} is NaN or Inf in {where}, though the true value is finite and in range"
            return Fault("nonfinite", message, worst, evidence=evidence)
        message = f"{pair.name} is outside its allowance in {_share(np.count_nonzero(ratios > 1), pair)}"
        return Fault("wrong", message, worst, self.score if self.score < HIGHEST_SCORE else None, evidence)


class StatedCriterion(_AllowanceCriterion):
    def __init__(self, pair: Pair, tolerance: Tolerance) -> None:
        self.pair, self._allowance = pair, Allowance.stated(tolerance)
        self.score, outside, self.nonfinite = errors_of(pair, self._allowance)
        if 0 < outside <= tolerance.share * pair.got.size:
            self.score = outside / (tolerance.share * pair.got.size)


class RoundedCriterion(_AllowanceCriterion):
    def __init__(self, pair: Pair, call: OpCall, traits: Traits, eps: float) -> None:
        self.pair, self._call, self._traits, self._eps = pair, call, traits, eps
        self._allowance = allowance_for(call, pair, traits, eps)
        self._by_pattern = eps > FLOAT32_EPS and class_of(call, traits) is not OpClass.MOVE
        self._measure()
        if math.isinf(self.score) and not self._allowance.strict and _is_tainted(call, traits):
            self.excuse_nonfinite()

    def excuse_nonfinite(self) -> None:
        self._allowance = replace(self._allowance, tainted=True)
        self._measure()

    def rescore(self, scale: Scale) -> bool:
        """Scores again with a new estimate of the scale, and says whether a better one could change much."""
        self._scale = scale
        self._measure()
        replays, errors = len(scale.moves), self._errors
        widespread = errors.outside > max(8, self.pair.got.size / 4) or math.isinf(errors.highest)
        hopeless = replays >= 4 and widespread and errors.highest > _HOPELESS
        # A pattern rests on many elements, whose scales are right on average long before each one is.
        return self.score > 1 and not hopeless and not (replays >= 8 and not errors.outside)

    def limit(self, ceiling: float) -> None:
        scale = self._scale.rows.max() if self._scale else 0
        if largest_finite(self.pair.expected) < FLOAT32_EPS * scale:
            return  # It has cancelled altogether, so its own size is no measure.
        if ceiling < self._allowance.ceiling:
            self._allowance = replace(self._allowance, ceiling=ceiling)
            self._measure()

    def allow(self, deviation: Deviation) -> bool:
        """Allows for a deviation if it applies to this result, and says whether it then passes."""
        pair, limits = self.pair, limits_of(self.pair.dtype)
        if not limits or not covers(deviation, pair, terms_of(self._call, self._traits, pair.got)):
            return False
        self._allowance = self._allowance.wider_by(deviation.bound, limits, pair.got.size, deviation.spreads)
        self._measure()
        return self.score <= 1

    def fault(self, call: OpCall) -> Fault:
        if self._errors.outside:
            fault = super().fault(call)
            pattern = self._find_pattern()
            telling = pattern.score > 1 and fault.kind == "wrong"
            return replace(fault, message=f"{fault.message}, and {pattern.message}") if telling else fault
        # No element is out by itself, so the evidence is set against what correct rounding gives.
        pair, limits = self.pair, limits_of(self.pair.dtype)
        assert limits
        size = np.nan_to_num(np.abs(pair.expected), posinf=0)
        allowed = np.maximum(limits.eps / 2 * 2 ** np.floor(np.log2(size)), limits.smallest_kept)
        beyond = np.nan_to_num(np.abs(widened(pair.got) - pair.expected) - allowed, nan=-1, posinf=-1)
        message = f"{pair.name} {self._pattern.message}"
        return Fault(
            "wrong", message, pair.worst(beyond, allowed), self.score, Evidence(call, pair.expected, allowed)
        )

    def _measure(self) -> None:
        self._errors = errors_of(self.pair, self._allowance, self._scale_rows)
        self._pattern = self._find_pattern() if self._by_pattern else NO_PATTERN
        self.score, self.nonfinite = max(self._errors.highest, self._pattern.score), self._errors.nonfinite

    def _find_pattern(self) -> Pattern:
        inputs = self._call.inputs
        is_unary = self._traits.pointwise and not self._call.backward and len(inputs) == 1
        argument = inputs[0] if is_unary and inputs[0].shape == self.pair.got.shape else None
        return pattern_of(self.pair, self._allowance, self._eps, self._scale, argument)


def _is_tainted(call: OpCall, traits: Traits) -> bool:
    """Whether a NaN or Inf went in, other than a mask that the op is meant to take."""
    for position, array in enumerate((*call.inputs, *(call.grad_outputs or ()))):
        may_mask = position >= 3 if traits.attends else traits.saturates or traits.selects
        if array is None or not limits_of(array.dtype):
            continue
        if (~np.isfinite(array) & ~(may_mask & (array == -np.inf))).any():
            return True
    return False


def _share(count: int | np.integer, pair: Pair) -> str:
    return f"{count:,} of {pair.got.size:,} elements"
