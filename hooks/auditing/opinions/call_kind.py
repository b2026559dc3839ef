"""Sorts calls into kinds, so that a costly check runs once for all that take one path in a kernel."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.tensors.layout import memory_order

_SMALL_INTEGERS = 8  # Axes, orders and kernel sizes. Larger ones are lengths, and change from call to call.


def kind_of(call: OpCall) -> Hashable:
    """What may choose another branch of a kernel: the options, the layouts and the special values."""
    options = options_of(call.template)
    arrays = tuple(
        _look_of(array) for array in (*call.inputs, *(call.grad_outputs or ())) if array is not None
    )
    return call.function, call.backward, options, arrays, tuple(call.requires_grad), tuple(call.repeats)


def options_of(template: Any) -> Hashable:
    return tuple(map(_class_of, leaves(template))), *template[1]


def _class_of(option: Any) -> Hashable:
    if isinstance(option, float):
        return option if option * 2 in range(-_SMALL_INTEGERS, _SMALL_INTEGERS) else (option > 0, option > 1)
    if isinstance(option, int):
        return max(-_SMALL_INTEGERS, min(option, _SMALL_INTEGERS))
    return repr(option)


def _look_of(array: Array) -> Hashable:
    layout = array.dtype.name, *(min(length, 2) for length in array.shape), *memory_order(array.strides)
    if not array.size or array.dtype.kind in "bc" or array.dtype.names:
        return layout
    if array.itemsize == 2 and array.dtype.kind in "fV":  # NumPy is slow at any arithmetic in 16 bits.
        return layout, _look_of_halves(array)
    values = array.astype(np.float32) if array.itemsize < 4 else array
    lowest, highest = values.min(), values.max()
    return layout, np.isnan(lowest), lowest == -np.inf, highest == np.inf, lowest < 0, (values == 0).any()


def _look_of_halves(array: Array) -> Hashable:
    """As an integer, a float's bits have its sign, and grow with its size. Beyond Inf they are a NaN."""
    inf, sign = int(np.array(np.inf, array.dtype).view(np.int16)), 1 << 15
    positive, negative = int(array.view(np.int16).max()), int(array.view(np.uint16).max()) - sign
    has_zero = array.view(np.uint16).min() == 0 or array.view(np.int16).min() == -sign
    return max(positive, negative) > inf, negative == inf, positive == inf, negative > 0, has_zero
