"""An array as a dtype, a shape, strides and raw bytes, and back again from a source that may lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.tensors.dtypes import numpy_dtype

_LEAST_ALIGNMENT = 16
_BEST_ALIGNMENT = 64


def is_dense(array: NDArray[Any]) -> bool:
    """Whether the elements fill one block of memory, in whatever order of the axes."""
    return array.flags.forc or _fill_a_block(array.shape, array.strides, array.itemsize)


def flatten(array: NDArray[Any]) -> tuple[tuple[int, ...] | None, NDArray[Any]]:
    """The strides (None for C order) and the elements in memory order.

    A dense array is not copied. Any other loses its gaps and keeps the order of its axes.
    """
    if array.flags.c_contiguous:
        # With an axis of length 1, only the strides tell channels-last from C order.
        if array.ndim < 4 or 1 not in array.shape or not array.size or min(array.strides) < 0:
            return None, array
    elif not is_dense(array) or min(array.strides) < 0:
        array = array.copy(order="K" if 0 not in array.strides else "C")
    return array.strides, array.ravel(order="K")


def raw_bytes(elements: NDArray[Any]) -> memoryview:
    """The memory of a C-contiguous array, whatever its dtype."""
    return elements.reshape(-1).view(np.uint8).data


def rebuild(dtype_name: str, shape: Sequence[int], strides: Sequence[int] | None, data: Any) -> NDArray[Any]:
    """A writable, aligned array over `data`, which is copied only if it is not both."""
    dtype = numpy_dtype(dtype_name)
    if strides is None and type(data) is bytes and len(data) < 4096:  # NumPy checks a small one quicker.
        try:
            array = np.ndarray(shape, dtype, bytearray(data))
            if 0 < array.nbytes == len(data) and -1 not in shape:
                return array
        except (TypeError, ValueError):
            pass
    if len(shape) > 64 or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError("a shape is not a short list of lengths")
    memory = _own(data)
    if math.prod(shape) * dtype.itemsize != len(memory) or not dtype.itemsize:
        raise ValueError(f"a {dtype_name} tensor of shape {tuple(shape)} came with {len(memory)} bytes")
    if strides is not None and not (
        all(type(stride) is int and stride >= 0 for stride in strides)
        and _fill_a_block(shape, strides, dtype.itemsize)
    ):
        raise ValueError(f"the strides of a tensor do not fit its shape {tuple(shape)}")
    return np.ndarray(shape, dtype, memory, 0, strides)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised memory that every framework takes as it is."""
    room = np.empty(size + _BEST_ALIGNMENT, np.uint8)
    start = -_address(room) % _BEST_ALIGNMENT
    return room[start : start + size]


def _fill_a_block(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    expected = itemsize
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length != 1:
            if stride != expected:
                return False
            expected *= length
    return True


def _own(data: Any) -> NDArray[np.uint8]:
    given = np.frombuffer(data, np.uint8)
    if given.flags.writeable and _address(given) % _LEAST_ALIGNMENT == 0:
        return given
    copy = aligned_bytes(given.size)
    copy[:] = given
    return copy


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])
