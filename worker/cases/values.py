"""Makes a case's inputs from its name, so that none is uploaded and a rerun has the same bits."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import ml_dtypes
import numpy as np
import psutil

from opscope.hooks.frameworks.caller import NotInstalled
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.worker.cases.case import BadCase, TensorSpec

_CHUNK = 1 << 20
_MOST_COPIES = 8
"""Of each value that must appear: enough to reach a kernel's main loop, too few to drown a reduction."""
_SURELY_FITS = 1 << 20
_BYTES_PER_ELEMENT = 32
"""A low estimate of what an input costs once the reference has its float64 copies."""


def seed_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:4], "big")


def make_storage(spec: TensorSpec, rng: np.random.Generator) -> Array:
    """The flat memory that the tensor is a view of."""
    elements = max(spec.storage, math.prod(spec.shape))
    if elements > _SURELY_FITS and elements * _BYTES_PER_ELEMENT > psutil.virtual_memory().available:
        raise BadCase("tensor_view_shapes", f"{elements:,} elements are too many for the free memory here")
    try:
        storage = np.empty(spec.storage, numpy_dtype(spec.dtype))
    except ValueError:
        raise NotInstalled(f"the dtype {spec.dtype} is not available") from None
    real, *imaginary = _components(storage)
    for component in (real, *imaginary):
        draw = _uniform_floats if is_inexact(component.dtype) else _uniform_integers
        for start in range(0, spec.storage, _CHUNK):
            part = component[start : start + _CHUNK]
            part[:] = draw(spec, part.dtype, part.size, rng)
    _plant(real, spec, rng)
    return storage


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return not (dtype.kind == "b" or "int" in dtype.name)


def _components(storage: Array) -> list[Array]:
    if storage.dtype.names:
        return [storage[name] for name in storage.dtype.names]
    return [storage.real, storage.imag] if storage.dtype.kind == "c" else [storage]


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if is_inexact(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max))


def _bounds(spec: TensorSpec, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The part of the range that the dtype can hold."""
    least, most = _limits(dtype)
    low, high = max(least, spec.low), min(most, spec.high)  # In this order, a NaN gives way to the limit.
    if low <= high and not is_inexact(dtype):
        low, high = math.ceil(low), math.floor(high)
    if low > high:
        raise BadCase("input_data_ranges", f"no {spec.dtype} lies from {spec.low} to {spec.high}")
    return low, high


def _uniform_integers(spec: TensorSpec, dtype: np.dtype[Any], size: int, rng: np.random.Generator) -> Array:
    low, high = _bounds(spec, dtype)
    return rng.integers(low, high, size, np.int64 if low < 0 else np.uint64, endpoint=True)


def _uniform_floats(spec: TensorSpec, dtype: np.dtype[Any], size: int, rng: np.random.Generator) -> Array:
    if not math.isfinite(spec.low) and str(spec.low) == str(spec.high):
        return np.full(size, spec.low)
    low, high = _bounds(spec, dtype)
    share = rng.random(size)
    if math.isfinite(spec.low) and math.isfinite(spec.high):
        drawn = low * (1 - share) + high * share
    else:  # An open range would otherwise hold nothing but huge numbers.
        info = ml_dtypes.finfo(dtype)
        signs = rng.choice([sign for sign, reached in ((-1, low < 0), (1, high >= 0)) if reached], size)
        drawn = signs * np.exp2(info.minexp + share * (info.maxexp - 1 - info.minexp))
    return np.asarray(np.clip(drawn, low, high))


def _plant(storage: Array, spec: TensorSpec, rng: np.random.Generator) -> None:
    """Puts the values that must appear where the view sees them, as far as the dtype and the size allow."""
    size = math.prod(spec.shape)
    values = [value for value in spec.musts if _holds(storage.dtype, value)][:size]
    if not values:
        return
    copies = min(max(size // (_MOST_COPIES * len(values)), 1), _MOST_COPIES)
    chosen = rng.choice(size, (len(values), copies), replace=False)
    indexes = np.unravel_index(chosen, spec.shape or (1,))
    places = sum((index * stride for index, stride in zip(indexes, spec.strides, strict=False)), 0 * chosen)
    for value, row in zip(values, places, strict=True):
        storage[spec.offset + row] = value if is_inexact(storage.dtype) else int(value)


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    least, most = _limits(dtype)
    if not is_inexact(dtype):
        return bool(least <= value <= most and value == int(value))
    return bool(least <= value <= most) or str(float(np.array(value).astype(dtype))) == str(value)
