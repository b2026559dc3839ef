"""Measures a parameter's gradient in the plain run against the ranks' copies or shards of it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.client.comparison.allowance import ESTIMATE_SPREAD
from opscope.client.comparison.distance import distance
from opscope.client.comparison.rows import as_rows, match
from opscope.hooks.ops.record import Sharding, TensorEntry, content_id
from opscope.hooks.tensors.summary import summarize

Array = NDArray[Any]
_MOST_FUSED = 3
"""As queries, keys and values are, in one weight that each rank has three runs of."""


class Gap(NamedTuple):
    """Between one rank's gradient and the part of the plain one that it stands for."""

    rank: int
    error: float
    shift: float
    """The difference of the norms. Like `error`, it is over the larger one."""
    gain: float
    """How many times larger the gradient would be if its terms did not cancel."""
    scale: float | None
    """The split run's over the plain one's, if that is all the difference."""
    estimated: bool = False


def gaps(whole: TensorEntry, parts: Mapping[int, TensorEntry], terms: float, allowed: float) -> list[Gap]:
    """`terms` is the norm that the gradient would have if nothing cancelled. Empty if they can't be read."""
    if not all(entry.content_id for entry in (whole, *parts.values())):
        return _estimated(whole, parts, terms, allowed)
    values = _values(whole)
    found = []
    for rank, part, sharding in _reduced(parts):
        if part.size and sharding and sharding.shape == values.shape:
            expected: Array | None = _shard(values, sharding)
        else:
            expected = _likeliest_shard(values, part, allowed) if part.size else None
        if expected is not None and expected.shape == part.shape:
            least = terms * math.sqrt(part.size / values.size)
            found.append(_gap(rank, expected, part, least, allowed))
    return found


def assembled(parts: Mapping[int, TensorEntry]) -> TensorEntry | None:
    """The whole gradient of a run that may have ranks itself. None if its shards have no placements."""
    first = next(iter(parts.values()))
    if not first.sharding:
        return first if len({entry.packed_summary for entry in parts.values()}) == 1 else None
    if not all(entry.content_id and entry.sharding for entry in parts.values()):
        return None
    whole = np.zeros(first.sharding.shape)
    places = np.arange(whole.size).reshape(whole.shape)
    for _, part, sharding in _reduced(parts):
        whole.flat[_shard(places, sharding or first.sharding)] = part
    strides = tuple(stride // whole.itemsize for stride in whole.strides)
    stored = _Assembled(content_id("float64", whole.reshape(-1).data), whole.reshape(-1))
    return TensorEntry(
        whole.shape, strides, "float64", "cpu", summary_source=summarize(whole), value_source=stored
    )


class _Assembled(NamedTuple):
    id: str
    elements: Array

    def read(self) -> Array:
        return self.elements


def combined_scale(whole: TensorEntry, parts: Mapping[int, TensorEntry], allowed: float) -> float | None:
    """What the ranks' gradients add up to, as a multiple of the plain one, if they are not copies."""
    entries = list(parts.values())
    are_whole = all(entry.content_id and entry.shape == whole.shape for entry in (whole, *entries))
    if not are_whole or len({entry.content_id for entry in entries}) < 2:
        return None
    scale, rest = _rescaled(_values(whole), total := sum(map(_values, entries), np.zeros(())))
    return scale if rest <= allowed * np.linalg.norm(total.ravel()) else None


def _rescaled(expected: Array, got: Array) -> tuple[float, float]:
    """The factor that takes `expected` nearest to `got`, and the norm of what is then left."""
    scale = float(np.vdot(expected, got).real) / (float(np.vdot(expected, expected).real) or 1)
    return scale, float(np.linalg.norm((got - scale * expected).ravel()))


def _gap(rank: int, expected: Array, got: Array, least: float, allowed: float) -> Gap:
    if not (np.isfinite(expected).all() and np.isfinite(got).all()):  # A gradient scaler skips such a step.
        is_alike = np.isfinite(expected).all() == np.isfinite(got).all()
        return Gap(rank, 0.0 if is_alike else math.inf, 0.0, 1.0, None)
    own, other, apart = (float(np.linalg.norm(each.ravel())) for each in (expected, got, got - expected))
    size = max(own, other, 1e-300)
    gain = max(1.0, least / size)
    scale, rest = _rescaled(expected, got)
    is_rescaled = own and rest <= min(allowed * gain * size, apart / 4)
    return Gap(rank, apart / size, abs(own - other) / size, gain, scale if is_rescaled else None)


def _estimated(
    whole: TensorEntry, parts: Mapping[int, TensorEntry], terms: float, allowed: float
) -> list[Gap]:
    """Summaries show how far a copy is off, and of shards only their norm."""
    entries = parts.values()
    if any("partial" in str(entry.sharding and entry.sharding.placements) for entry in entries):
        return []
    found = []
    for rank, entry in parts.items():
        if entry.shape == whole.shape and (apart := distance(whole, entry)):
            gain = ESTIMATE_SPREAD * max(1.0, terms / max(whole.norm or 0, entry.norm or 0, 1e-300))
            is_rescaled = apart.cosine is not None and 1 - apart.cosine < min(allowed, apart.error / 4) ** 2
            scale = apart.scale if is_rescaled else None
            found.append(Gap(rank, apart.error, apart.shift, gain, scale, True))
    copies, rest = divmod(sum(math.prod(entry.shape) for entry in entries), max(math.prod(whole.shape), 1))
    if not found and copies and not rest and whole.norm:
        norm = math.hypot(*(entry.norm or 0 for entry in entries)) / math.sqrt(copies)
        shift = abs(norm - whole.norm) / max(norm, whole.norm)
        if shift > allowed * (gain := max(1.0, terms / whole.norm)):  # Equal norms would prove nothing.
            found.append(Gap(min(parts), shift, shift, gain, None, True))
    return found


def _reduced(parts: Mapping[int, TensorEntry]) -> Iterator[tuple[int, Array, Sharding | None]]:
    """A DTensor that knows itself to be a partial sum is reduced when the optimizer uses it."""
    groups: dict[object, list[int]] = defaultdict(list)
    for rank, entry in parts.items():
        key: object = rank
        if (sharding := entry.sharding) and any("partial" in each for each in sharding.placements):
            axes = zip(sharding.placements, sharding.coordinate, strict=False)
            key = tuple(at for placement, at in axes if "partial" not in placement)
        groups[key].append(rank)
    for ranks in groups.values():
        total, sharding = (
            sum((_values(parts[rank]) for rank in ranks), np.zeros(())),
            parts[ranks[0]].sharding,
        )
        is_mean = sharding and "partial(avg)" in sharding.placements
        yield ranks[0], total / len(ranks) if is_mean else total, sharding


def _shard(whole: Array, sharding: Sharding) -> Array:
    """A strided shard is cut from what the other axes of the mesh have left."""
    axes = zip(sharding.placements, sharding.mesh, sharding.coordinate, strict=False)
    for placement, count, at in sorted(axes, key=lambda axis: axis[0].startswith("strided")):
        if "shard" in placement:
            axis = int(placement.partition("(")[2].rstrip(")"))
            length = -(-whole.shape[axis] // count)
            whole = whole.take(np.arange(whole.shape[axis])[at * length : (at + 1) * length], axis)
    return whole


def _likeliest_shard(whole: Array, part: Array, allowed: float) -> Array | None:
    """For a parameter that was sharded by hand, along one axis."""
    if part.shape == whole.shape:
        return whole
    differing = [n for n, (x, y) in enumerate(zip(whole.shape, part.shape, strict=False)) if x != y]
    if whole.ndim != part.ndim or len(differing) != 1:
        return None
    axis = differing[0]
    rows, own = (np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1) for each in (whole, part))
    candidates = [*_slices(len(rows), len(own))]
    found = match(as_rows(own, -1), as_rows(rows, -1), allowed)
    if found.errors.max() <= allowed:
        return whole.take(found.partners, axis)

    def likeness(chosen: Array) -> float:
        return abs(float(np.vdot(rows[chosen], own).real)) / (float(np.linalg.norm(rows[chosen])) or 1)

    return whole.take(max(candidates, key=likeness), axis) if candidates else None


def _slices(total: int, length: int) -> Iterator[Array]:
    for runs in range(1, _MOST_FUSED + 1):
        if total % runs == length % runs == 0 and length < total:
            indices, run = np.arange(total).reshape(runs, -1), length // runs
            for start in {*range(0, total // runs - run, run), total // runs - run}:
                yield indices[:, start : start + run].ravel()


def _values(entry: TensorEntry) -> Array:
    values = np.asarray(entry.value)
    return values.astype(np.complex128 if np.iscomplexobj(values) else np.float64)
