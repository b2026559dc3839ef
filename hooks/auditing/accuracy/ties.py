"""Ops that pick among elements are right whichever of several equal ones they pick."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import limits_of


def untied(call: OpCall, pair: Pair, traits: Traits, eps: float) -> Pair:
    """`pair`, expecting the device's own choice wherever that is as good as the replay's."""
    keywords = call.template[1]
    if keywords.get("stable") or not call.inputs:
        return pair
    source = widened(call.inputs[0])
    if call.backward:
        return _with_shared_gradients(pair, source, eps) if pair.got.shape == source.shape else pair
    is_index = pair.got.dtype.kind == "i" and pair.position == traits.indices
    axis = _axis(call, traits)
    try:
        got, expected = (
            _picked(source, a, axis, traits) if is_index else a for a in (pair.got, pair.expected)
        )
    except (IndexError, ValueError):
        return pair
    if traits.ranks and axis is not None and source.ndim:
        if is_index and (np.diff(np.sort(pair.got, axis), axis=axis) == 0).any():
            return pair
        if call.argument(4, "sorted", True) is False:
            got, expected = np.sort(widened(got), axis), np.sort(expected, axis)
    same = (got == expected) | ((got != got) & (expected != expected))
    return replace(pair, expected=np.where(same, pair.got.astype(pair.expected.dtype), pair.expected))


def _axis(call: OpCall, traits: Traits) -> int | None:
    if traits.axis is None:
        return None
    axis = call.argument(traits.axis, "dim", call.template[1].get("axis"))
    if isinstance(axis, int):
        return axis
    return None if traits.flattens else -1


def _picked(source: Array, indices: Array, axis: int | None, traits: Traits) -> Array:
    """The elements of `source` that `indices` name."""
    if indices.min() < 0:
        raise IndexError("an index is negative")
    if axis is not None and source.ndim:
        kept = indices if indices.ndim == source.ndim else np.expand_dims(indices, axis)
        return np.take_along_axis(source, kept, axis).reshape(indices.shape)
    # Pooling counts within each channel, and a reduction without an axis within the whole tensor.
    channels = 1
    if traits.axis is None:
        channels = source.shape[0] * (source.shape[1] if source.shape[:2] == indices.shape[:2] else 1)
    flat = np.take_along_axis(source.reshape(channels, -1), indices.reshape(channels, -1), 1)
    return flat.reshape(indices.shape)


def _with_shared_gradients(pair: Pair, source: Array, eps: float) -> Pair:
    """Equal elements may split their gradient in any way, as long as it adds up to the same."""
    got, expected = widened(pair.got).ravel(), pair.expected.ravel()
    differs = np.flatnonzero(~(np.abs(got - expected) <= 2 * eps * np.abs(expected)))
    if not differs.size or limits_of(source.dtype) is None:
        return pair
    groups = np.unique(source.ravel()[differs], return_inverse=True)[1]
    surplus = np.bincount(groups, got[differs] - expected[differs])
    sizes = np.sqrt(np.bincount(groups, got[differs] ** 2 + expected[differs] ** 2))
    excused = differs[((np.abs(surplus) <= 2 * eps * sizes) & (np.bincount(groups) > 1))[groups]]
    settled = expected.copy()
    settled[excused] = got[excused]
    return replace(pair, expected=settled.reshape(pair.got.shape))
