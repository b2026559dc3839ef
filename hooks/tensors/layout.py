"""How a tensor's elements lie in memory, in the form that the compiled summaries take."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

from opscope.hooks.tensors.dtypes import numpy_dtype

_MOST_AXES = 8
WALK = struct.Struct(f"=3q{_MOST_AXES}q{_MOST_AXES}q")
"""The kind of element, their count, the number of axes, and each axis's length and stride in bytes."""
_KINDS = ("float32", "float16", "bfloat16", "bool", "int8", "uint8", "int16", "int32", "int64", "float64")
"""In the order of the enumerations in `one_pass.c` and `cuda_summary.cu`."""
_LOWEST = 4096
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - _LOWEST)).from_address(_LOWEST)).cast("B")


class Layout(NamedTuple):
    """What many tensors have in common, so it is worked out once."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    walk: bytes
    """How to visit the elements in row-major order."""
    span: int
    """The number of bytes, if the elements fill them in some order of the axes. Otherwise 0."""


@functools.lru_cache(maxsize=4096)
def layout_of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Layout | None:
    """None for a tensor that the compiled summaries cannot read."""
    if dtype not in _KINDS:
        return None
    size, count = numpy_dtype(dtype).itemsize, math.prod(shape)
    axes = _merged(shape, strides)
    if len(axes) > _MOST_AXES:
        return None
    padding = [0] * (_MOST_AXES - len(axes))
    lengths, steps = [length for length, _ in axes], [stride * size for _, stride in axes]
    walk = WALK.pack(_KINDS.index(dtype), count, len(axes), *lengths, *padding, *steps, *padding)
    order = memory_order(strides)
    is_dense = _merged([shape[axis] for axis in order], [strides[axis] for axis in order]) == [(count, 1)]
    return Layout(shape, strides, dtype, walk, count * size if is_dense else 0)


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes from the slowest to the fastest in memory."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def memory_at(address: int) -> memoryview:
    """The host's memory from `address` on. It is valid only while the tensor there lives."""
    return _MEMORY[max(address - _LOWEST, 0) :]  # An empty tensor's address may be 0.


def _merged(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest axes that visit the same elements in the same order, each as a length and a stride."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = axes[-1][0] * length, stride
        elif length != 1:
            axes.append((length, stride))
    return axes or [(1, 1)]
