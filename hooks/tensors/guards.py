"""The memory that a tensor is a view of, with guard bytes wherever the tensor has no element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.tensors.formats import limits_of

GUARD = 64
"""Elements after the last one. As an offset, it keeps the alignment of any dtype."""
_PATTERN = (90.5, -77.5, 0.3, 0, -0.7)
"""Few ops leave all of these as they are. A NaN would come out of most in-place kernels unchanged."""


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    lengths = [max(length, 1) for length in shape]
    return tuple(math.prod(lengths[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    steps = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(length < 2 or stride == dense for length, stride, dense in steps)


def distinct_part(array: NDArray[Any], strides: Sequence[int]) -> NDArray[Any]:
    """`array`, with only the first slice of each axis of stride 0."""
    return array[(*(slice(None if stride else 1) for stride in strides), ...)]


def view_of(storage: NDArray[Any], shape: Sequence[int], strides: Sequence[int], offset: int) -> NDArray[Any]:
    size = storage.itemsize
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), offset * size, [s * size for s in strides]
    )


def bare(array: NDArray[Any], strides: Sequence[int]) -> NDArray[Any]:
    """The least memory in which the view with these strides holds `array`. Its gaps hold zeros."""
    memory = np.zeros(_span(array.shape, strides), array.dtype)
    view_of(memory, array.shape, strides, 0)[...] = array
    return memory


def guarded(array: NDArray[Any], strides: Sequence[int], offset: int, written: bool) -> NDArray[Any]:
    """Flat memory in which the view with these strides and this offset holds `array`."""
    # Integers that are only read may be indices. A kernel that reads others should still get valid ones.
    own = array.size and not (written or limits_of(array.dtype))
    filler = array.reshape(-1)[::-1] if own else pattern((len(_PATTERN),), array.dtype)
    length = offset + _span(array.shape, strides) + GUARD
    memory = np.tile(filler, length // filler.size + 1)[:length]
    view_of(memory, array.shape, strides, offset)[...] = array
    return memory


def pattern(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """What memory holds that nothing has been written to."""
    values = np.array(_PATTERN, np.float64 if limits_of(dtype) else np.int64).astype(dtype)
    return np.tile(values, math.prod(shape) // values.size + 1)[: math.prod(shape)].reshape(shape)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum(max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True))
