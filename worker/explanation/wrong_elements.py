"""Says where in a result its wrong elements lie, if that is too orderly to be chance."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opscope.hooks.ops.call import Array

_CHANCE = 0.01
_FILLED = 0.75
"""The share of a region's indices that must have a wrong element. Some may be right by luck."""
_LONGEST_TAIL = 32
_PERIODS = (2, 3, 4, 8, 16, 32, 64, 128, 256)
_MOST_LISTED = 4


class _Region(NamedTuple):
    text: str
    size: int
    """How many indices of its axis it covers."""
    chosen: int
    """How many wrong elements it was drawn round. Those are no evidence for it."""


def pattern_in(wrong: Array, channels: bool = False) -> str:
    """Such as "the last 3 of each row", or "" if there is none. With `channels`, axis 1 counts those."""
    count = int(np.count_nonzero(wrong))
    if count in (0, wrong.size):
        return ""
    if count == 1:
        return f"one element, at {np.argwhere(wrong)[0].tolist()}"
    regions: list[str] = []
    covered = wrong.size
    for axis, length in enumerate(wrong.shape):
        indices = np.flatnonzero(wrong.any(tuple(n for n in range(wrong.ndim) if n != axis)))
        noun, suffix = _name_of(axis, wrong.ndim, channels)
        region = _region(indices, length, noun)
        if region and _is_telling(region.size, length, count - region.chosen):
            regions.insert(0, region.text + suffix)
            covered = covered // length * region.size
    tail = wrong.size - int(wrong.argmax())
    is_tighter = tail < covered or (tail == covered and len(regions) > 1)
    if is_tighter and wrong.flat[-1] and count >= _FILLED * tail and _is_telling(tail, wrong.size, count):
        return f"the last {tail:,} elements"
    if len(regions) == 1:
        return regions[0].replace("columns (", "of each row (columns ")
    return ", in ".join(regions)


def _is_telling(covered: int, length: int, count: int) -> bool:
    return bool((covered / length) ** count < _CHANCE)


def _name_of(axis: int, rank: int, channels: bool) -> tuple[str, str]:
    if axis == 1 and (rank >= 4 or channels):
        return "channel", " (axis 1)"
    if axis == rank - 1:
        return "column" if rank > 1 else "element", ""
    return ("row", "") if axis == rank - 2 else ("slice", f" of axis {axis}")


def _region(indices: Array, length: int, noun: str) -> _Region | None:
    first, last = int(indices[0]), int(indices[-1])
    at_end, size = last == length - 1, last - first + 1
    if size == 1:
        return _Region(f"{noun} {first}", 1, int(first not in (0, length - 1)))
    if indices.size >= _FILLED * size and size < length:
        if at_end and size <= min(first, _LONGEST_TAIL):
            return _Region(f"the last {size} {noun}s ({first} to {last})", size, 0)
        if at_end:
            return _Region(f"everything from {noun} {first} on", size, 0)
        return _Region(f"{noun}s {first} to {last}", size, 1 + (first > 0))
    for period in _PERIODS:
        places = np.unique(indices % period)
        size = int(np.isin(np.arange(length) % period, places).sum())
        if (
            2 * period <= length
            and places.size <= min(period / 2, _MOST_LISTED)
            and indices.size >= _FILLED * size
        ):
            return _Region(f"{_listed(noun, places)} of every {period}", size, places.size)
    is_few = indices.size <= min(_MOST_LISTED, length / 4)
    return _Region(_listed(noun, indices), indices.size, indices.size) if is_few else None


def _listed(noun: str, indices: Array) -> str:
    *others, last = map(str, indices)
    return f"{noun}s {', '.join(others)} and {last}" if others else f"{noun} {last}"
