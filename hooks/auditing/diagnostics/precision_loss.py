"""Ops that round correctly and still destroy information. Each rule looks at a sample first."""

from __future__ import annotations

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Evidence
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS, eps_of, is_mask, limits_of

Lost = tuple[str, Array]
"""What was lost, and how much at each element."""

UNDERFLOW = "underflow"
_FEWEST = 8
_ORDINARY = 0.01
"""Beside a value this large, those that underflow are too small to matter, as in a peaked softmax."""


def precision_loss_in(call: OpCall, pair: Pair, traits: Traits) -> Fault | None:
    if "c" in (pair.dtype.kind, pair.expected.dtype.kind) or pair.dtype.kind == "b":
        return None
    for id, rule in (FLOAT_RULES if limits_of(pair.dtype) else INTEGER_RULES).items():
        if lost := rule(call, pair, traits):
            worst = pair.worst(np.nan_to_num(lost[1], nan=-1, posinf=-1))
            evidence = Evidence(call, pair.expected, np.zeros(()))
            return Fault("lossy", lost[0], worst, evidence=evidence, rule=id)
    return None


def _flushed(call: OpCall, pair: Pair, traits: Traits) -> Lost | None:
    """Most values are too small for the dtype."""
    got, expected = pair.sample
    if not _most((got == 0) & (expected != 0), expected != 0, fewest=min(got.size, 4)):
        return None
    limits = limits_of(pair.dtype)
    assert limits
    size = np.abs(pair.expected)
    flushed = (pair.got == 0) & (size > 0) & (size < limits.smallest_kept)
    probabilities = pair.expected.min() >= 0 and pair.expected.max() <= 1
    suspect = traits.casts and not call.backward and not probabilities
    if not _most(flushed, size > 0, 1) or (size.max() >= _ORDINARY and not suspect):
        return None
    if not traits.pointwise and 1e-30 < size.max() < 1e-13:  # The replay's own rounding of a true 0.
        return None
    # In float32's range, what underflows beside values that are kept is smaller by many orders.
    if limits.smallest_kept < 1e-30 and size.max() > limits.smallest_kept / FLOAT32_EPS:
        return None
    share = np.count_nonzero(flushed) / np.count_nonzero(size)
    message = f"{share:.0%} of the nonzero values of {pair.name} are too small for {pair.dtype.name}"
    return f"{message}, and become 0", np.where(flushed, size, 0)


def _merged(call: OpCall, pair: Pair, traits: Traits) -> Lost | None:
    """Distinct integers, such as positions or ids, become one value."""
    if call.backward or not (traits.casts or traits.counts) or not _whole(pair.sample[1]):
        return None
    if not all(_counts_something(array) for array in _read(call, traits)) or not _whole(pair.expected):
        return None
    got = widened(pair.got)
    kept = np.isfinite(got) & ~is_mask(pair.expected)
    if (got == pair.expected)[kept].all():
        return None
    before, after = np.unique(pair.expected[kept]), np.unique(got[kept])
    if after.size == before.size:
        return None
    message = (
        f"{before.size:,} distinct integers from {before[0]:.0f} to {before[-1]:.0f} "
        f"merge into {after.size:,} in {pair.dtype.name}"
    )
    return message, np.where(kept, np.abs(got - pair.expected), 0)


def _promoted(call: OpCall, pair: Pair, traits: Traits) -> Lost | None:
    """Integers merge in a cast that the program never wrote."""
    if call.backward or not traits.promotes or eps_of(pair.dtype) <= FLOAT32_EPS:
        return None
    for position, array in enumerate(call.inputs):
        before = np.unique(array[~is_mask(array)]) if array.dtype.kind in "iu" else np.zeros(0)
        after = np.unique(before.astype(pair.dtype).astype(np.float64))
        if before.size - after.size >= _FEWEST:
            message = (
                f"input {position} is promoted to {pair.dtype.name}, in which its {before.size:,} "
                f"distinct integers from {before[0]} to {before[-1]} merge into {after.size:,}"
            )
            return message, np.abs(widened(pair.got) - pair.expected)
    return None


def _collapsed(call: OpCall, pair: Pair, traits: Traits) -> Lost | None:
    """What tells the values apart is small beside what they share, and is rounded away."""
    if call.backward or not (traits.casts or traits.counts):
        return None
    got, expected = pair.sample
    low, high, dtype = expected.min(), expected.max(), pair.dtype.name
    if low > 0.9 and high < 1 and np.mean(got == 1) >= 0.5 and eps_of(pair.dtype) > FLOAT32_EPS:
        message = f"values just below 1, such as decay rates, become exactly 1 in {dtype}"
        return message, np.where(pair.got == 1, 1 - pair.expected, 0)
    if (
        not (low >= 16 or (high <= -16 and not is_mask(low)))
        or not np.std(got - expected) > np.std(expected) / 5
    ):
        return None
    before, after = np.unique(expected).size, np.unique(got).size
    if before < 2 * _FEWEST or after > before / 2:
        return None
    message = f"{before:,} close values from {low:.10g} to {high:.10g} merge into {after:,} in {dtype}"
    return message, np.abs(widened(pair.got) - pair.expected)


def _absorbed(call: OpCall, pair: Pair, traits: Traits) -> Lost | None:
    """An update is too small to change most of what it is added to."""
    if call.backward or not traits.adds or len(call.inputs) < 2 or eps_of(pair.dtype) <= FLOAT32_EPS:
        return None
    before = call.inputs[pair.position]
    if before.shape != pair.got.shape or before.dtype != pair.dtype:
        return None
    (got, expected), start = pair.sample, pair.sampled(before)
    updated = (expected != start) & ~is_mask(start)
    # A small branch beside a residual stream is ordinary. Weights and running totals are written in place.
    share = 0.97 if any(call.requires_grad[1:]) else 0.5 if call.changes else 0.75
    if np.count_nonzero(updated) < _FEWEST or (lost := np.mean((got == start)[updated])) <= share:
        return None
    message = (
        f"{lost:.0%} of what is added is too small to change the {pair.dtype.name} value that it is added to"
    )
    return message, np.where(pair.got == before, np.abs(pair.expected - widened(before)), 0)


def _saturated(call: OpCall, pair: Pair, traits: Traits) -> Lost | None:
    """An 8-bit float stops at its largest value."""
    limits = limits_of(pair.dtype)
    if limits is None or pair.got.itemsize > 1:
        return None
    clipped = np.isfinite(pair.got) & (np.abs(pair.expected) > 2 * limits.largest)
    if np.mean(clipped) < 0.01:
        return None
    message = f"{np.mean(clipped):.0%} of the values are clipped to {pair.dtype.name}'s {limits.largest:g}"
    return message, np.where(clipped, np.abs(pair.expected), 0)


def _wrapped(call: OpCall, pair: Pair, traits: Traits) -> Lost | None:
    """True values lie outside a narrow integer dtype. The pair expects them, not what they wrap to."""
    if pair.dtype.kind not in "iu" or pair.got.itemsize == 8 or not (traits.casts or traits.counts):
        return None
    limits = np.iinfo(pair.dtype)
    true = pair.expected.astype(np.float64)
    outside = np.isfinite(true) & ((true <= limits.min - 1) | (true >= limits.max + 1))
    if not outside.any():
        return None
    message = (
        f"{np.count_nonzero(outside):,} of {outside.size:,} values do not fit {limits.dtype}, and wrap around"
    )
    return message, np.where(outside, np.abs(true), 0)


def _truncated(call: OpCall, pair: Pair, traits: Traits) -> Lost | None:
    """Fractions are cast to bytes without being scaled first."""
    if not traits.casts or pair.got.itemsize > 1 or pair.got.any() or np.unique(pair.expected).size < _FEWEST:
        return None
    return f"every value is a fraction, and becomes 0 in {pair.dtype.name}", np.abs(pair.expected)


FLOAT_RULES = {
    UNDERFLOW: _flushed,
    "integers-merge": _merged,
    "promoted-integers-merge": _promoted,
    "close-values-merge": _collapsed,
    "update-vanishes": _absorbed,
    "float8-clips": _saturated,
}
INTEGER_RULES = {"integers-wrap": _wrapped, "fractions-vanish": _truncated}
RULES_OF_ANY_PART = frozenset({"integers-merge", "promoted-integers-merge", "float8-clips", "integers-wrap"})
"""A tensor breaks these if a part of it does. The others are about most of its values."""


def _most(chosen: Array, among: Array, fewest: int) -> bool:
    count = np.count_nonzero(chosen)
    return bool(count >= fewest and count > np.count_nonzero(among) / 2)


def _whole(values: Array) -> bool:
    return bool((values == np.round(values)).all())


def _read(call: OpCall, traits: Traits) -> list[Array]:
    """The inputs with several values, apart from one that is only there to be written or for its dtype."""
    inputs = call.inputs
    if traits.casts:
        inputs = inputs[1:] if call.changes else inputs[:1]
    return [array for array in inputs if array.size > 1]


def _counts_something(array: Array) -> bool:
    """Large floats are all whole numbers, by their spacing alone."""
    eps = eps_of(array.dtype)
    if not eps:
        return True
    sizes = np.abs(widened(array[array != 0]))
    return _whole(sizes) and bool(np.count_nonzero(sizes * eps < 0.25) >= sizes.size / 10)
