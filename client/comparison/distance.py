"""How far apart two tensors are: exactly from their values, or estimated from their summaries."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.ops.record import TensorEntry
from opscope.hooks.tensors.formats import is_lowest
from opscope.hooks.tensors.summary import Summary

_PAST_FLOAT16 = 2.0**16
_CHUNK = 1 << 18


class Distance(NamedTuple):
    error: float
    """The norm of the difference over the larger norm. Infinite if there is a `mismatch`."""
    scale: float = 1.0
    """B's norm over A's."""
    cosine: float | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    """Relative to A. From summaries, it and `max_abs` are lower bounds."""
    estimated: bool = False
    mismatch: str = ""
    """A difference that has no size: in shape, in what is not finite, or in being there at all."""
    worst: tuple[tuple[int, ...], float, float] | None = None
    """The index of the largest difference, and the elements of A and B there."""
    peak: float = 0.0
    """From values: the largest difference over the largest element."""

    @property
    def shift(self) -> float:
        """The difference of the norms over the larger one."""
        return 1 - min(self.scale, 1 / self.scale) if self.scale else 1.0


_SAME = Distance(0.0, 1.0, 1.0, 0.0, 0.0)


def distance(a: TensorEntry, b: TensorEntry) -> Distance | None:
    """None if the two can't be compared."""
    if [n for n in a.shape if n != 1] != [n for n in b.shape if n != 1]:
        return Distance(math.inf, mismatch=f"has shape {list(a.shape)} in A and {list(b.shape)} in B")
    if a.content_id and b.content_id:
        if (a.content_id, a.strides) == (b.content_id, b.strides):
            return _SAME
        return _between_values(np.asarray(a.value), np.asarray(b.value))
    first, second = a.summary, b.summary
    if first is None or second is None:
        return None
    if first.min != second.min and _means_minus_inf(first.min) and _means_minus_inf(second.min):
        return None
    return _between_summaries(first, second, math.prod(a.shape))


def _means_minus_inf(values: Any) -> Any:
    """A mask is filled with the lowest value of some dtype, and may since have been widened."""
    return is_lowest(values, "bfloat16") | (is_lowest(values, "float16") & (values >= -_PAST_FLOAT16))


def _between_summaries(a: Summary, b: Summary, size: int) -> Distance | None:
    if (a.nan_count, a.inf_count) != (b.nan_count, b.inf_count):
        counts = [f"{side.nan_count:,} NaN and {side.inf_count:,} Inf" for side in (a, b)]
        return Distance(math.inf, estimated=True, mismatch=f"has {counts[0]} in A, but {counts[1]} in B")
    if not (a.norm or b.norm) or (a[:4] == b[:4] and list(a.sketch) == list(b.sketch)):
        return _SAME._replace(estimated=True)
    at_ends = max(abs(a.min - b.min), abs(a.max - b.max))
    if not math.isfinite(a.norm + b.norm + at_ends + math.hypot(*a.sketch, *b.sketch)):
        return None
    # The norms are exact, so the sketches need only estimate the angle. The means and the ends are bounds.
    along, across = abs(a.norm - b.norm), math.sqrt(a.norm) * math.sqrt(b.norm)
    apart = math.hypot(along, across * _chord(a, b) if across else 0.0)
    apart = min(max(apart, abs(a.mean - b.mean) * size**0.5, at_ends), a.norm + b.norm)
    max_abs = max(at_ends, abs(a.mean - b.mean), abs(a.norm - b.norm) / size**0.5)
    return Distance(
        error=apart / max(a.norm, b.norm),
        scale=_ratio(b.norm, a.norm),
        cosine=_cosine(1 - (apart - along) / across * (apart + along) / across / 2, 1) if across else None,
        max_abs=max_abs,
        max_rel=_ratio(max_abs, max(abs(a.min), abs(a.max))),
        estimated=True,
    )


def _chord(a: Summary, b: Summary) -> float:
    """How far apart the two tensors would be if each had a norm of 1."""
    first, second = ([each / side.norm for each in side.sketch] for side in (a, b))
    direct, opposed = math.dist(first, second), math.dist(first, [-each for each in second])
    # An estimate errs by a share of its length, so the shorter of the two is the better.
    return math.sqrt(min(direct**2, 2) if direct <= opposed else 4 - min(opposed**2, 2))


def _between_values(a: NDArray[Any], b: NDArray[Any]) -> Distance | None:
    if a.dtype.names or b.dtype.names or a.dtype.kind in "SUmM" or b.dtype.kind in "SUmM":
        return None
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    sums = np.zeros(4)
    max_abs = max_rel = largest = 0.0
    worst = unlike = 0
    for start in range(0, a.size, _CHUNK):
        with np.errstate(all="ignore"):
            x, y = (flat[start : start + _CHUNK].astype(wide) for flat in (flat_a, flat_b))
            alike = _means_minus_inf(x.real) & _means_minus_inf(y.real)
            unfinite = ~(np.isfinite(x) & np.isfinite(y))
            if unfinite.any():
                odd = unfinite & ~alike & (x != y) & ~(np.isnan(x) & np.isnan(y))
                worst = worst if unlike or not odd.any() else start + int(odd.argmax())
                unlike += int(odd.sum())
            x[alike | unfinite] = y[alike | unfinite] = 0
            gap = np.abs(x - y)
            sums += [np.vdot(u, v).real for u, v in ((x, x), (y, y), (x, y), (gap, gap))]
            max_rel = max(max_rel, float(np.max(gap / np.abs(x), where=x != 0, initial=0)))
        largest = max(largest, float(np.abs(x).max()), float(np.abs(y).max()))
        if gap.max() > max_abs:
            max_abs, worst = float(gap.max()), worst if unlike else start + int(gap.argmax())
    if not (unlike or max_abs):
        return _SAME
    norm_a, norm_b, apart = (math.sqrt(total) for total in sums[[0, 1, 3]])
    index = tuple(map(int, np.unravel_index(worst, a.shape)))
    return Distance(
        error=math.inf if unlike else _ratio(apart, max(norm_a, norm_b)),
        scale=_ratio(norm_b, norm_a),
        cosine=_cosine(sums[2], norm_a * norm_b),
        max_abs=max_abs,
        max_rel=max_rel,
        mismatch=f"has a NaN or Inf on one side only, in {unlike:,} of {a.size:,} elements" if unlike else "",
        worst=(index, float(wide(flat_a[worst]).real), float(wide(flat_b[worst]).real)),
        peak=_ratio(max_abs, largest),
    )


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if 0 < bottom < math.inf else math.inf


def _cosine(product: float, lengths: float) -> float | None:
    return max(-1.0, min(1.0, float(product) / lengths)) if 0 < lengths < math.inf else None
