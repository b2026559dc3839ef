"""The values on which kernels break, and which samples leave out."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.accuracy.op_class import refined
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.trials.layouts import as_seen_through
from opscope.hooks.auditing.trials.preconditions import range_may_change, values_may_change
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import traits_of
from opscope.hooks.tensors.formats import Limits, limits_of

Random = np.random.Generator

_FACTOR = 1.05
"""Thousands of factors within this of 1 have a product that neither overflows nor vanishes."""


class Values(NamedTuple):
    change: Callable[[Array, Limits, Random], Array]
    """Takes and gives float64."""
    backward: bool = False
    """Whether gradients are checked too. At the ends of the range their formulas overflow on any device."""
    elementary: bool = False
    """Whether it is only for ops with no intermediate value, which could overflow in a correct kernel."""


def _between(low: float, high: float, like: Array, random: Random) -> Array:
    """Magnitudes of every order between the two, with the signs of `like`."""
    signs: Array = np.sign(like)
    return signs * np.exp(random.uniform(math.log(low), math.log(high), like.shape))


def _planted(*special: float) -> Callable[[Array, Limits, Random], Array]:
    def plant(values: Array, _: Limits, random: Random) -> Array:
        flat = values.flatten()
        places = random.permutation(flat.size)[: max(len(special), min(flat.size // 8, 4 * len(special)))]
        flat[places] = np.resize(special, places.size)
        return flat.reshape(values.shape)

    return plant


VALUES = {
    # `exp` overflows float32 at 89, so a softmax or a tanh that is written as in a textbook does too.
    "large values": Values(lambda x, limits, _: x * 16, backward=True),
    "small values": Values(lambda x, limits, _: x * max(2.0**-14, limits.smallest_kept**0.25), backward=True),
    "huge values": Values(lambda x, limits, _: x * min(2.0**20, limits.largest**0.25)),
    "the largest values": Values(lambda x, limits, r: _between(64, limits.largest, x, r), elementary=True),
    "tiny values": Values(lambda x, limits, r: _between(limits.smallest_kept, 1e-3, x, r), elementary=True),
    # A variance that is taken in one pass cancels.
    "values far from 0": Values(lambda x, limits, _: x + limits.eps**-0.5, backward=True),
    # A maximum that starts from 0, or pads with it.
    "negative values": Values(lambda x, limits, _: -np.abs(x)),
    "halves, ties and zeros": Values(lambda x, limits, r: _planted(0)(np.round(x * 2) / 2, limits, r)),
    "NaN": Values(_planted(math.nan)),
    "-Inf": Values(_planted(-math.inf)),
    "Inf": Values(_planted(math.inf, -math.inf)),
}


def with_values(call: OpCall, positions: Collection[int], values: Values, random: Random) -> OpCall | None:
    """None if that changes none of the inputs at `positions`."""
    if values.elementary and not refined(call, traits_of(call.op)).elementary:
        return None
    changed = {}
    for position in positions:
        array = call.inputs[position]
        limits = limits_of(array.dtype)
        # Complex functions have branch cuts, and infinities on which libraries differ.
        if limits and range_may_change(call, position) and (values.backward or array.dtype.kind != "c"):
            changed[position] = np.asarray(values.change(widened(array), limits, random))
    return _replaced(call, changed)


def with_large_integers(call: OpCall, random: Random) -> OpCall | None:
    """They lose digits in a kernel that works in floats, or in fewer bits. Indices and counts stay."""
    traits = traits_of(call.op)
    if not (traits.elementary or traits.multilinear or traits.ties or traits.moves) or traits.scatters:
        return None
    first = call.inputs[0]
    if first.dtype.kind not in "iu" or call.op in ("one_hot", "repeat_interleave"):
        return None
    most = np.iinfo(first.dtype).max // 2
    return _replaced(call, {0: np.sign(first) * random.integers(most // 2, most, first.shape)})


def redrawn(call: OpCall, positions: Collection[int], random: Random) -> OpCall:
    """With new floats from the range of each input's own, which keeps them in the op's domain."""
    changed = {}
    for position in positions:
        array = call.inputs[position]
        if limits_of(array.dtype) and array.dtype.kind != "c" and values_may_change(call, position):
            values = widened(array)
            if call.op.rpartition(".")[2] in ("prod", "cumprod"):
                changed[position] = _between(1 / _FACTOR, _FACTOR, values, random)
            elif values.size and np.isfinite(values).all():
                changed[position] = random.uniform(values.min(), values.max(), array.shape)
    return _replaced(call, changed) or call


def _replaced(call: OpCall, changed: dict[int, Array]) -> OpCall | None:
    inputs = list(call.inputs)
    for position, values in changed.items():
        inputs[position] = as_seen_through(np.asarray(values), call.strides[position]).astype(
            inputs[position].dtype
        )
    return replace(call, inputs=inputs) if changed else None
