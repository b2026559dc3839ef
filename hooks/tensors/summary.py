"""Summaries of arrays on the host.

The elements, in row-major order, are cut into blocks of `ROWS` rows of `COLUMNS`. Element (b, i, j) enters
projection k of the sketch with the weight `block[b, k] * row[i] * column[j, k]`, so that all the projections
cost one pass. The weights are part of the trace format.
"""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.tensors.dtypes import name_of
from opscope.hooks.tensors.layout import layout_of

Array = NDArray[Any]
Figures = tuple[float, float, float, float, Sequence[float]]
"""Of some whole blocks: the least and greatest element, the sum, the sum of squares and the sketch."""

COLUMNS = 272  # 16 x 17: rows stay aligned, and one channel of a usual width falls in many columns.
ROWS = 128
BLOCK = ROWS * COLUMNS
BLOCK_WEIGHTS = 4093  # They repeat after this many blocks.

_CHUNK = 6 * BLOCK  # Stays in a core's cache from the first pass to the last.
_LEAST_SAFE = 1e-12  # The squares of smaller float32 numbers lose digits.
PROJECTIONS = 8
PACKED_SUMMARY = struct.Struct(f"<4d2Q{PROJECTIONS}d")
"""A summary as compiled code gives it, and as a trace file holds it."""


class Summary(NamedTuple):
    """Statistics of a tensor's finite elements. With none, `min`, `max` and `mean` are NaN."""

    min: float
    max: float
    mean: float
    norm: float
    nan_count: int
    inf_count: int
    sketch: Sequence[float]
    """Fixed random projections of the elements in row-major order, whatever their dtype and layout.

    The Euclidean distance between two sketches estimates the one between their tensors.
    """

    @classmethod
    def unpacked(cls, packed: bytes) -> Summary:
        figures = PACKED_SUMMARY.unpack(packed)
        return cls._make((*figures[:6], figures[6:]))

    def packed(self) -> bytes:
        return PACKED_SUMMARY.pack(*self[:6], *self.sketch)


EMPTY = Summary(math.nan, math.nan, math.nan, 0.0, 0, 0, (0.0,) * PROJECTIONS)


class Weights(NamedTuple):
    block: Array
    row: Array
    column: Array


@functools.cache
def weights() -> Weights:
    """Each has a mean square of 1 and is far from 0, so that every element counts."""

    def drawn(name: bytes, *shape: int) -> Array:
        words = np.frombuffer(hashlib.shake_128(name).digest(4 * math.prod(shape)), "<i4")
        uniform = words.reshape(shape) / 2.0**31
        spread: Array = (uniform + np.copysign(1.0, uniform)) * math.sqrt(3 / 7)
        return spread.astype(np.float32).astype(np.float64)

    return Weights(
        drawn(b"block", BLOCK_WEIGHTS, PROJECTIONS),
        drawn(b"row", ROWS),
        drawn(b"column", COLUMNS, PROJECTIONS) / math.sqrt(PROJECTIONS),
    )


def packed_weights() -> bytes:
    """As `one_pass.c` and `cuda_summary.cu` take them."""
    return b"".join(each.tobytes() for each in weights())


@functools.cache
def compiled() -> Callable[[int, bytes], bytes | None] | None:
    """`one_pass.summarize`, unless opscope was installed where there is no C compiler."""
    try:
        from opscope.hooks.tensors.one_pass import summarize, use_weights
    except ImportError:
        return None
    use_weights(packed_weights())
    return summarize


def summarize(array: Array) -> Summary:
    """A complex array counts as its real and imaginary parts."""
    if packed := summarize_quickly(array):
        return Summary.unpacked(packed)
    array = _as_real(array)
    if not array.size:
        return EMPTY
    with np.errstate(all="ignore"):
        return _if_plain(_figures(_chunks(array)), array.size) or _summarize_with_care(array)


def summarize_quickly(array: Array) -> bytes | None:
    """The packed summary, if one pass can give it."""
    array, in_one_pass = _as_real(array), compiled()
    if in_one_pass is None or any(stride % array.itemsize for stride in array.strides):
        return None
    layout = layout_of(
        array.shape, tuple(each // array.itemsize for each in array.strides), name_of(array.dtype)
    )
    return layout and in_one_pass(array.__array_interface__["data"][0], layout.walk)


def _if_plain(figures: Figures, count: int) -> Summary | None:
    """None if the passes met a NaN, an Inf, an overflow or an underflow."""
    low, high, total, squares, sketch = figures
    if squares < math.inf and (high > _LEAST_SAFE or low < -_LEAST_SAFE or low == high == 0):
        return Summary(low, high, total / count, math.sqrt(squares), 0, 0, sketch)
    return None


def _summarize_with_care(array: Array) -> Summary:
    nans = infs = 0
    low, high = math.inf, -math.inf
    for chunk in _chunks(array):
        finite = np.isfinite(chunk)
        if missing := chunk.size - int(np.count_nonzero(finite)):
            not_numbers = int(np.count_nonzero(chunk != chunk))
            nans, infs, chunk = nans + not_numbers, infs + missing - not_numbers, chunk[finite]
        if chunk.size:
            low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
    if low > high:
        return EMPTY._replace(nan_count=nans, inf_count=infs)
    scale = math.ldexp(1.0, math.frexp(max(high, -low))[1] - 1)
    chunks = (np.where(np.isfinite(chunk), chunk, 0).astype(np.float64) / scale for chunk in _chunks(array))
    _, _, total, squares, sketch = _figures(chunks)
    mean, norm = total / (array.size - nans - infs) * scale, math.sqrt(squares) * scale
    return Summary(low, high, mean, norm, nans, infs, tuple(each * scale for each in sketch))


def _figures(chunks: Iterable[Array]) -> Figures:
    parts = [_figures_of_chunk(chunk, number * _CHUNK // BLOCK) for number, chunk in enumerate(chunks)]
    lows, highs, totals, squares, sketches = zip(*parts, strict=True)
    return min(lows), max(highs), sum(totals), sum(squares), tuple(map(sum, zip(*sketches, strict=True)))


def _figures_of_chunk(chunk: Array, first_block: int) -> Figures:
    low, high = float(np.minimum.reduce(chunk)), float(np.maximum.reduce(chunk))
    rows = min(ROWS, -(-chunk.size // COLUMNS))
    if missing := -chunk.size % (rows * COLUMNS):
        chunk = np.concatenate([chunk, np.zeros(missing, chunk.dtype)])
    grid, blocks = chunk.reshape(-1, rows, COLUMNS), chunk.reshape(-1, 1, rows * COLUMNS)
    ones, row = _row_weights(chunk.dtype, rows)
    per_block = weights().block[np.arange(first_block, first_block + len(grid)) % BLOCK_WEIGHTS]
    sketch = np.add.reduce(row @ grid @ weights().column * per_block)
    total = np.add.reduce(ones @ grid, None, np.float64)
    squares = np.add.reduce(blocks @ blocks.swapaxes(1, 2), None, np.float64)
    return low, high, float(total), float(squares), sketch.tolist()


@functools.cache
def _row_weights(dtype: np.dtype[Any], rows: int) -> tuple[Array, Array]:
    return np.ones(rows, dtype), weights().row[:rows].astype(dtype)


def _chunks(array: Array) -> Iterator[Array]:
    """The elements in row-major order, as floats. Only the last chunk ends inside a block."""
    for start in range(0, array.size, _CHUNK):
        yield _widened(_stretch(array, start, min(start + _CHUNK, array.size)))


def _stretch(array: Array, start: int, stop: int) -> Array:
    """`array.ravel()[start:stop]`, without a copy of the rest: an expanded tensor may be vast."""
    if array.flags.c_contiguous or array.ndim == 1:
        return array.reshape(-1)[start:stop]
    inner = array.size // len(array)
    first, last = start // inner, (stop - 1) // inner
    start, stop = start - first * inner, stop - first * inner
    if inner <= _CHUNK // 8:
        return array[first : last + 1].ravel()[start:stop]
    parts = [
        _stretch(part, max(start - index * inner, 0), min(stop - index * inner, inner))
        for index, part in enumerate(array[first : last + 1])
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _widened(array: Array) -> Array:
    exact_in_float32 = array.itemsize <= 2 or (array.itemsize == 4 and array.dtype.kind == "f")
    return np.ascontiguousarray(array, np.float32 if exact_in_float32 else np.float64)


def _as_real(array: Array) -> Array:
    if array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    if array.dtype.names:  # A stand-in for a dtype that NumPy lacks: its fields are alike.
        return array[..., None].view(array.dtype[0])
    return array
