"""Rounding that is harmless unless a later op magnifies it. The audit watches for that op."""

from __future__ import annotations

import numpy as np

from opscope.hooks.finding import Evidence
from opscope.hooks.judge.judgement import Fault
from opscope.hooks.judge.op_table import ANGLE, DIFFERENCE, Traits
from opscope.hooks.judge.pair import Pair
from opscope.hooks.judge.precision import FLOAT32_EPS, eps_of, widened
from opscope.hooks.op_call import OpCall

_LARGEST = 8 << 20  # Bytes. The audit holds on to a risky call, and angles and variances are small.
_CANCELLED_STEPS = 8
_COARSE_ANGLE = 0.25


def risk_in(call: OpCall, pair: Pair, traits: Traits) -> Fault | None:
    eps = eps_of(pair.dtype)
    if call.backward or not eps or pair.got.dtype.kind == "c":
        return None
    if sum(array.nbytes for array in (*call.inputs, pair.got)) > _LARGEST:
        return None
    got, expected = pair.sample
    evidence = Evidence(call, pair.expected, np.zeros(()))
    if traits.subtracts and call.inputs[0].shape == pair.got.shape:
        size = np.abs(pair.sampled(call.inputs[0]))
        if np.mean(np.abs(expected) < _CANCELLED_STEPS * eps * size) > 0.5:
            worst = pair.worst(np.abs(widened(call.inputs[0])))
            message = f"it subtracts nearly equal {pair.dtype.name} values, so only their rounding is left"
            return Fault("lossy", message, worst, evidence=evidence, waits_for=DIFFERENCE)
    errors = np.abs(got - expected)
    if eps >= FLOAT32_EPS and ((errors >= _COARSE_ANGLE) & np.isfinite(errors)).any():
        worst = pair.worst(np.nan_to_num(np.abs(widened(pair.got) - pair.expected), posinf=0))
        message = f"{pair.dtype.name} rounds angles by up to {abs(worst.got - worst.expected):.2g} radians"
        return Fault("lossy", message, worst, evidence=evidence, waits_for=ANGLE)
    return None
