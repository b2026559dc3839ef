"""Rounding that is harmless unless a later op magnifies it. The audit watches for that op."""

from __future__ import annotations

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Evidence
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import Rounding, Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS, eps_of, is_mask

_LARGEST = 8 << 20  # Bytes. The audit holds on to such a call, and angles and variances are small.
_CANCELLED_ULPS = 8
_COARSE_ANGLE = 0.25
_EPSILON = 2e-3
_SHORTEST_RAMP = 32
_LONGEST_FACTOR = 4096


def latent_loss_in(call: OpCall, pair: Pair, traits: Traits) -> Fault | None:
    if call.backward or not eps_of(pair.dtype) or pair.got.dtype.kind == "c":
        return None
    if not may_be_latent(call, pair.got):
        return None
    for id, (rounding, rule) in RULES.items():
        if message := rule(call, pair, traits):
            worst = pair.worst(np.nan_to_num(np.abs(widened(pair.got) - pair.expected), posinf=0))
            evidence = Evidence(call, pair.expected, np.zeros(()))
            return Fault("lossy", message, worst, evidence=evidence, rule=id, latent=rounding)
    return None


def may_be_latent(call: OpCall, result: Array | None) -> bool:
    return sum(array.nbytes for array in (*call.inputs, result) if array is not None) <= _LARGEST


def _stalled(call: OpCall, pair: Pair, traits: Traits) -> str:
    """A running total may miss one small term, but not many. An epsilon is meant to vanish."""
    if not traits.adds or eps_of(pair.dtype) <= FLOAT32_EPS or call.inputs[0].shape != pair.got.shape:
        return ""
    (got, expected), start = pair.sample, pair.sampled(call.inputs[0])
    lost = (got == start) & (np.abs(expected - start) > _EPSILON) & ~is_mask(start)
    return (
        f"a running {pair.dtype.name} total has stopped growing: what is added is too small"
        if lost.all()
        else ""
    )


def _undecayed(call: OpCall, pair: Pair, traits: Traits) -> str:
    """Only an update in place counts: weights and averages are meant to decay over many steps."""
    if not traits.scales or not call.changes or eps_of(pair.dtype) <= FLOAT32_EPS:
        return ""
    (got, expected), start = pair.sample, pair.sampled(call.inputs[pair.position])
    lost = (got == start).all() and np.mean(expected != start) > 0.5
    return (
        f"its factor is too close to 1 to change any {pair.dtype.name} value, so none decays" if lost else ""
    )


def _cancelled(call: OpCall, pair: Pair, traits: Traits) -> str:
    if not traits.subtracts or call.inputs[0].shape != pair.got.shape:
        return ""
    noise = _CANCELLED_ULPS * eps_of(pair.dtype) * np.abs(pair.sampled(call.inputs[0]))
    most = np.mean(np.abs(pair.sample[1]) < noise) > 0.5
    return (
        f"it subtracts nearly equal {pair.dtype.name} values, so only their rounding is left" if most else ""
    )


def _one(call: OpCall, pair: Pair, traits: Traits) -> str:
    got, expected = pair.sample
    most = (traits.adds or traits.subtracts) and np.mean((got == 1) & (expected != 1)) > 0.5
    if not most:
        return ""
    return f"most values vanish beside 1 in {pair.dtype.name}, before a logarithm; use log1p"


def _stepped(call: OpCall, pair: Pair, traits: Traits) -> str:
    """Evenly spaced values are positions, a position bias, a grid or a schedule."""
    if not (traits.casts or traits.counts or traits.scales) or pair.got.ndim == 0:
        return ""
    row = (-1,) * (pair.got.ndim - 1)
    got = pair.got[row]
    if got.size < _SHORTEST_RAMP or (merged := np.mean(got[1:] == got[:-1])) < 0.25:
        return ""
    steps = np.diff(pair.expected[row])
    even = (np.abs(steps - steps[0]) < np.abs(steps[0]) / 10).all()
    return (
        f"{merged:.0%} of evenly spaced values merge with their neighbour in {pair.dtype.name}"
        if even
        else ""
    )


def _rounded(call: OpCall, pair: Pair, traits: Traits) -> str:
    """A vector of frequencies or of times is cast to 16 bits."""
    is_vector = pair.got.size == max(pair.got.shape, default=1) <= _LONGEST_FACTOR
    if not traits.casts or not is_vector or eps_of(pair.dtype) <= FLOAT32_EPS:
        return ""
    message = f"it rounds a factor of large angles to {pair.dtype.name}, which moves them by a radian or more"
    if not np.not_equal(*pair.sample).any():
        return ""
    return message


def _coarse(call: OpCall, pair: Pair, traits: Traits) -> str:
    errors = np.abs(np.subtract(*pair.sample))
    largest = errors[np.isfinite(errors)].max(initial=0)
    if largest < _COARSE_ANGLE:
        return ""
    return f"{pair.dtype.name} rounds angles by {largest:.2g} radians"


RULES = {
    "total-stalls": (Rounding.UPDATE, _stalled),
    "decay-vanishes": (Rounding.UPDATE, _undecayed),
    "cancellation": (Rounding.DIFFERENCE, _cancelled),
    "lost-beside-one": (Rounding.NEAR_ONE, _one),
    "ramp-merges": (Rounding.RAMP, _stepped),
    "frequencies-rounded": (Rounding.FACTOR, _rounded),
    "angles-rounded": (Rounding.ANGLE, _coarse),
}
