"""Judges dropout from the mask that its forward shows: the rate, the scale, and the same mask backward."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE, StatedCriterion
from opscope.hooks.auditing.accuracy.pair import paired
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.auditing.opinions.distribution import judge_draws
from opscope.hooks.auditing.opinions.opinion import Opinion
from opscope.hooks.frameworks.opinions import Draw, Dropout
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.tensors.formats import FLOAT32_EPS, limits_of

_ROUNDINGS = 3  # In eps: the probability, its reciprocal and the product are each rounded.


class DropoutOpinion(Opinion):
    def __init__(self, dropout: Dropout, value: Array, output: Array) -> None:
        self._dropout = dropout
        limits = limits_of(output.dtype)
        assert limits
        self._rtol = _ROUNDINGS * max(limits.eps, FLOAT32_EPS / (1 - dropout.probability))
        self._atol = limits.smallest_kept + self._rtol * (abs(dropout.shift) + abs(dropout.dropped))
        if_kept = widened(value) * dropout.scale + dropout.shift
        # An element that gives the same either way, as 0 does, shows nothing of the mask.
        shows = np.isfinite(if_kept) & (np.abs(if_kept - dropout.dropped) > 4 * self._atol)
        kept = shows & ~(np.abs(widened(output) - dropout.dropped) <= self._atol)
        shared = tuple(range(value.ndim - dropout.shared_axes, value.ndim))
        masks = np.stack([shows.any(shared, keepdims=True), kept.any(shared, keepdims=True)])
        self._masks, self._mask_shape = np.packbits(masks), masks.shape

    def judge(self, call: OpCall, got: Results) -> Judgement | None:
        dropout, result = self._dropout, got.outputs[0]
        if result is None:
            return None
        shown, kept = (
            np.unpackbits(self._masks, count=math.prod(self._mask_shape)).reshape(self._mask_shape) > 0
        )
        if call.grad_outputs is None:
            source, shift, dropped = call.inputs[0], dropout.shift, dropout.dropped
            message = f"a kept element is {dropout.scale:.6g} times its input"
        else:
            assert call.grad_outputs[0] is not None
            source, shift, dropped = call.grad_outputs[0], 0.0, 0.0
            message = (
                f"it is {dropout.scale:.6g} times the output's gradient where the forward kept an element"
            )
        if_kept = widened(source) * dropout.scale + shift
        is_kept = np.where(shown, kept, ~(np.abs(widened(result) - dropped) <= self._atol))
        # A NaN or Inf may be multiplied by the mask, or be left out by it.
        expected = np.where(np.isfinite(if_kept), np.where(is_kept, if_kept, dropped), widened(result))
        [pair] = paired(call, Results([result]), Results([expected]))
        criterion = StatedCriterion(pair, Tolerance(self._rtol, self._atol))
        if criterion.score > 1:
            fault = criterion.fault(call)
            fault = replace(
                fault, message=f"{fault.message}; {message}", evidence=None
            )  # No repro has this mask.
            return Judgement(min(criterion.score, HIGHEST_SCORE), fault=fault)
        if call.backward:
            return Judgement(criterion.score)
        keeping = Draw("bernoulli", (1 - dropout.probability,))
        rate = judge_draws(keeping, kept[shown].astype(result.dtype), "its choices of what to keep")
        return rate if rate.fault else Judgement(max(criterion.score, rate.score or 0))
