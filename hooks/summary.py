"""Summaries of arrays on the host.

The elements, in row-major order, are cut into blocks of `ROWS` rows of `COLUMNS`. Element (b, i, j) enters
projection k of the sketch with the weight `block[b, k] * row[i] * column[j, k]`, so that all the projections
cost one pass. The weights are part of the trace format.
"""

from __future__ import annotations

import functools
import hashlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.dtypes import numpy_dtype
from opscope.hooks.record import Summary

Array = NDArray[Any]

PROJECTIONS = 8
COLUMNS = 272  # 16 x 17: rows stay aligned, and one channel of a usual width falls in many columns.
ROWS = 128
BLOCK = ROWS * COLUMNS
BLOCK_WEIGHTS = 4093  # They repeat after this many blocks.

_CHUNK = 6 * BLOCK  # Stays in a core's cache from the first pass to the last.
_BATCH_BYTES = 1 << 18
_MOST_WAITING_BYTES = 1 << 23
_LEAST_SAFE = 1e-12  # The squares of smaller float32 numbers lose digits.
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


def summarize(array: Array) -> Summary:
    """A complex array counts as its real and imaginary parts."""
    array = _as_real(array)
    if not array.size:
        return EMPTY
    with np.errstate(all="ignore"):
        summary = _summarize_finite(_chunks(array), array.size)
        return summary if _is_plain(summary.min, summary.max, summary.norm) else _summarize_with_care(array)


class Batches:
    """Summarises small arrays many at a time, since a NumPy call costs more than a pass over one."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, str], _Batch] = {}
        self._bytes = 0

    def summarize(self, data: memoryview, dtype: str) -> Callable[[], Summary]:
        """Takes elements in row-major order as they are now, and gives a function that returns their summary."""
        length = len(data)
        batch = self._open.get((length, dtype))
        if batch is None:
            elements = np.frombuffer(data, numpy_dtype(dtype))
            if not 0 < elements.size <= BLOCK or elements.dtype.kind == "c" or elements.dtype.names:
                return known(summarize(elements))
            batch = self._open[length, dtype] = _Batch(elements.size, elements.dtype)
        later = _Later()
        later.batch = batch
        batch.waiting.append((later, data.tobytes()))
        self._bytes += length + COLUMNS * 4
        if len(batch.waiting) * length > _BATCH_BYTES:
            self._open.pop((length, dtype)).compute()
        elif self._bytes > _MOST_WAITING_BYTES:
            self.finish()
        return later

    def finish(self) -> None:
        batches, self._open, self._bytes = self._open, {}, 0
        for batch in batches.values():
            batch.compute()


def known(summary: Summary) -> Callable[[], Summary]:
    return lambda: summary


class _Batch:
    """Arrays of one size and dtype. One thread may add while another computes."""

    def __init__(self, size: int, dtype: np.dtype[Any]) -> None:
        self.waiting: list[tuple[_Later, bytes]] = []
        self._size, self._dtype = size, dtype
        self._lock = threading.Lock()

    def compute(self) -> None:
        with self._lock, np.errstate(all="ignore"):
            if not self.waiting:
                return
            asked, pieces = zip(*self.waiting[:], strict=True)
            padding = bytes(-self._size % COLUMNS * self._dtype.itemsize)
            rows = _widened(np.frombuffer(padding.join((*pieces, b"")), self._dtype)).reshape(len(asked), -1)
            elements = rows[:, : self._size]
            squares, sums, columns = _products(rows)
            # One product per array, so that its summary does not depend on its company.
            sketches = (columns[:, None] @ weights().column)[:, 0] * weights().block[0]
            lows, highs = np.minimum.reduce(elements, 1), np.maximum.reduce(elements, 1)
            means, norms = np.add.reduce(sums, 1, np.float64) / self._size, np.sqrt(squares, dtype=np.float64)
            figures = zip(*(each.tolist() for each in (lows, highs, means, norms, sketches)), strict=True)
            for index, (low, high, mean, norm, sketch) in enumerate(figures):
                later = asked[index]
                if _is_plain(low, high, norm):
                    later.summary = Summary(low, high, mean, norm, 0, 0, tuple(sketch))
                else:
                    later.summary = _summarize_with_care(elements[index])
                later.batch = None
            del self.waiting[: len(asked)]


class _Later:
    __slots__ = ("batch", "summary")

    batch: _Batch | None
    summary: Summary

    def __call__(self) -> Summary:
        if batch := self.batch:
            batch.compute()
        return self.summary


def _is_plain(low: float, high: float, norm: float) -> bool:
    """Whether the quick passes met no NaN, Inf, overflow or underflow."""
    return norm < math.inf and (high > _LEAST_SAFE or low < -_LEAST_SAFE or low == high == 0)


def _summarize_finite(chunks: Iterable[Array], count: int) -> Summary:
    low, high = math.inf, -math.inf
    parts = []
    for chunk in chunks:
        whole = chunk.size - chunk.size % BLOCK
        if whole:
            parts.append(_products(chunk[:whole].reshape(-1, BLOCK)))
        if rest := chunk.size - whole:
            last = np.zeros((1, rest + -rest % COLUMNS), chunk.dtype)
            last[0, :rest] = chunk[whole:]
            parts.append(_products(last))
        low, high = min(low, np.minimum.reduce(chunk)), max(high, np.maximum.reduce(chunk))
    squares, sums, columns = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    per_block = weights().block.take(np.arange(len(columns)), axis=0, mode="wrap")
    sketch = np.add.reduce(columns @ weights().column * per_block)
    mean, norm = float(np.add.reduce(sums, None, np.float64)) / count, math.sqrt(sum(squares.tolist()))
    return Summary(float(low), float(high), mean, norm, 0, 0, tuple(sketch.tolist()))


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
    scaled = _summarize_finite(chunks, array.size - nans - infs)
    sketch = tuple(each * scale for each in scaled.sketch)
    return Summary(low, high, scaled.mean * scale, scaled.norm * scale, nans, infs, sketch)


def _products(blocks: Array) -> tuple[Array, Array, Array]:
    """For each block of whole rows: its sum of squares, and its plain and its weighted column sums."""
    grid = blocks.reshape(len(blocks), -1, COLUMNS)
    ones, row = _row_weights(blocks.dtype, grid.shape[1])
    return (blocks[:, None] @ blocks[:, :, None]).ravel(), ones @ grid, row @ grid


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
