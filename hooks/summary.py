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
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.record import Summary

Array = NDArray[Any]

PROJECTIONS = 8
COLUMNS = 272  # 16 x 17: rows stay aligned, and one channel of a usual width falls in many columns.
ROWS = 128
BLOCK = ROWS * COLUMNS
BLOCK_WEIGHTS = 4093  # They repeat after this many blocks.

_CHUNK = 6 * BLOCK  # Stays in a core's cache from the first pass to the last.
_BATCH_BYTES = 1 << 19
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
        passes = [_passes(blocks) for chunk in _chunks(array) for blocks in _blocks(chunk)]
        low, high, squares, total, sketch = _combine(*map(np.concatenate, zip(*passes, strict=True)))
        if _is_plain(low, high, squares):
            return Summary(low, high, total / array.size, math.sqrt(squares), 0, 0, sketch)
        return _summarize_with_care(array)


class Batches:
    """Summarises small arrays many at a time, since a NumPy call costs more than a pass over one."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, np.dtype[Any]], _Batch] = {}
        self._bytes = 0

    def summarize(self, array: Array) -> Callable[[], Summary]:
        """Takes the elements as they are now, and gives a function that returns their summary."""
        if not 0 < array.size <= BLOCK or array.dtype.kind == "c" or array.dtype.names:
            summary = summarize(array)
            return lambda: summary
        if self._bytes > _BATCH_BYTES:
            self.finish()
        self._bytes += array.nbytes
        key = (array.size, array.dtype)
        batch = self._open.get(key)
        if batch is None:
            batch = self._open[key] = _Batch(*key)
        return batch.add(array.tobytes())

    def finish(self) -> None:
        batches, self._open, self._bytes = self._open, {}, 0
        for batch in batches.values():
            batch.compute()


class _Batch:
    """Arrays of one size and dtype. One thread may add while another asks."""

    __slots__ = ("_count", "_dtype", "_lock", "_size", "_summaries", "_waiting")

    def __init__(self, size: int, dtype: np.dtype[Any]) -> None:
        self._size, self._dtype = size, dtype
        self._count = 0
        self._waiting: list[bytes] = []
        self._summaries: list[Summary] = []
        self._lock = threading.Lock()

    def add(self, elements: bytes) -> Callable[[], Summary]:
        self._waiting.append(elements)
        self._count += 1
        return functools.partial(self._summary, self._count - 1)

    def _summary(self, index: int) -> Summary:
        if index >= len(self._summaries):
            self.compute()
        return self._summaries[index]

    def compute(self) -> None:
        with self._lock, np.errstate(all="ignore"):
            waiting, size = self._waiting[:], self._size
            if not waiting:
                return
            padding = bytes(-size % COLUMNS * self._dtype.itemsize)
            rows = _widened(np.frombuffer(padding.join([*waiting, b""]), self._dtype))
            rows = rows.reshape(len(waiting), -1)
            lows, highs, squares, sums, columns = _passes(rows, size)
            totals = sums.sum(axis=1, dtype=np.float64)
            # One product per array, so that its summary does not depend on its company.
            sketches = (columns[:, None] @ weights().column)[:, 0] * weights().block[0]
            figures = zip(*(part.tolist() for part in (lows, highs, squares, totals, sketches)), strict=True)
            self._summaries += [
                Summary(low, high, total / size, math.sqrt(square), 0, 0, sketch)
                if _is_plain(low, high, square)
                else _summarize_with_care(rows[index, :size])
                for index, (low, high, square, total, sketch) in enumerate(figures)
            ]
            del self._waiting[: len(waiting)]


def _is_plain(low: float, high: float, squares: float) -> bool:
    """Whether the quick passes met no NaN, Inf, overflow or underflow."""
    return squares < math.inf and (high > _LEAST_SAFE or low < -_LEAST_SAFE or low == high == 0)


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
    scaled = (np.where(np.isfinite(chunk), chunk, 0).astype(np.float64) / scale for chunk in _chunks(array))
    passes = [_passes(blocks) for chunk in scaled for blocks in _blocks(chunk)]
    _, _, squares, total, sketch = _combine(*map(np.concatenate, zip(*passes, strict=True)))
    mean = total / (array.size - nans - infs) * scale
    return Summary(low, high, mean, math.sqrt(squares) * scale, nans, infs, [each * scale for each in sketch])


def _passes(blocks: Array, size: int | None = None) -> tuple[Array, Array, Array, Array, Array]:
    """For each block: its least and greatest element, sum of squares, and plain and weighted column sums.

    A block of `size` elements is padded with zeros to whole rows.
    """
    elements = blocks[:, :size]
    if blocks.shape[1] % COLUMNS:
        blocks = np.pad(blocks, ((0, 0), (0, -blocks.shape[1] % COLUMNS)))
    grid = blocks.reshape(len(blocks), -1, COLUMNS)
    ones, row = _row_weights(blocks.dtype, grid.shape[1])
    squares = (blocks[:, None] @ blocks[:, :, None]).ravel()
    return np.minimum.reduce(elements, 1), np.maximum.reduce(elements, 1), squares, ones @ grid, row @ grid


def _combine(
    lows: Array, highs: Array, squares: Array, sums: Array, columns: Array
) -> tuple[float, float, float, float, list[float]]:
    per_block = weights().block.take(np.arange(len(columns)), axis=0, mode="wrap")
    sketch = (columns @ weights().column * per_block).sum(axis=0)
    square, total = squares.sum(dtype=np.float64), sums.sum(dtype=np.float64)
    return float(lows.min()), float(highs.max()), float(square), float(total), sketch.tolist()


@functools.cache
def _row_weights(dtype: np.dtype[Any], rows: int) -> tuple[Array, Array]:
    return np.ones(rows, dtype), weights().row[:rows].astype(dtype)


def _blocks(chunk: Array) -> Iterator[Array]:
    whole = chunk.size - chunk.size % BLOCK
    if whole:
        yield chunk[:whole].reshape(-1, BLOCK)
    if whole < chunk.size:
        yield chunk[None, whole:]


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
