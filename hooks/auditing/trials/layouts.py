"""The ways in which a tensor's elements lie in memory when a model, and not a test, has made it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.trials.preconditions import may_be_broadcast
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.tensors.guards import contiguous_strides, distinct_part

Strides = tuple[int, ...]
Layout = Callable[[tuple[int, ...]], Strides | None]
"""Gives the strides for a shape, or None if a tensor of that shape has no such layout."""

_PADDING = 3


def transposed(shape: tuple[int, ...]) -> Strides | None:
    rank = len(shape)
    return _in_order(shape, [*range(rank - 2), rank - 1, rank - 2]) if rank >= 2 else None


def permuted(shape: tuple[int, ...]) -> Strides | None:
    return _in_order(shape, [*reversed(range(len(shape)))]) if len(shape) >= 3 else None


def channels_last(shape: tuple[int, ...]) -> Strides | None:
    return _in_order(shape, [0, *range(2, len(shape)), 1]) if len(shape) in (4, 5) else None


def sliced(shape: tuple[int, ...]) -> Strides | None:
    """As `x[..., ::2]`."""
    return tuple(2 * stride for stride in contiguous_strides(shape)) if shape else None


def narrowed(shape: tuple[int, ...]) -> Strides | None:
    """As `x[..., :n]`: each row is contiguous, and a gap follows it."""
    return contiguous_strides((*shape[:-1], shape[-1] + _PADDING)) if len(shape) >= 2 else None


def broadcast_rows(shape: tuple[int, ...]) -> Strides | None:
    return (0, *contiguous_strides(shape[1:])) if len(shape) >= 2 else None


def broadcast_columns(shape: tuple[int, ...]) -> Strides | None:
    return (*contiguous_strides(shape[:-1]), 0) if shape else None


LAYOUTS: dict[str, tuple[Layout, int]] = {
    "transposed": (transposed, 0),
    "permuted": (permuted, 0),
    "channels-last": (channels_last, 0),
    "sliced": (sliced, 0),
    "narrowed": (narrowed, 0),
    "offset": (contiguous_strides, 1),
    "broadcast rows": (broadcast_rows, 0),
    "broadcast columns": (broadcast_columns, 0),
}
"""Each with its offset. One element is enough to spoil the alignment too."""


def laid_out(call: OpCall, positions: Collection[int], layout: Layout, offset: int = 0) -> OpCall | None:
    """None if that changes none of the inputs at `positions`."""
    inputs, strides, offsets = list(call.inputs), list(call.strides), dict(call.offsets)
    for position in positions:
        steps = layout(inputs[position].shape)
        if steps is None or (0 in steps and not may_be_broadcast(call, position)):
            continue
        inputs[position], strides[position] = as_seen_through(inputs[position], steps), steps
        if offset:
            offsets[position] = offset
    if strides == list(call.strides) and offsets == call.offsets:
        return None
    return replace(call, inputs=inputs, strides=strides, offsets=offsets)


def as_seen_through(array: Array, strides: Strides) -> Array:
    """`array` with its first slice repeated along each axis of stride 0."""
    return np.array(np.broadcast_to(distinct_part(array, strides), array.shape), order="C")


def _in_order(shape: tuple[int, ...], order: list[int]) -> Strides:
    """Dense, with the axes in this order from the slowest to the fastest."""
    strides = contiguous_strides([shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))
