"""Judges one step's gradients, as the optimizers saw them, and follows a wrong one back to its start."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opscope.client.comparison.error_model import growth
from opscope.client.comparison.rows import Matrix, norms
from opscope.client.comparison.splits.flow import Flow
from opscope.client.comparison.splits.forward import Check
from opscope.client.comparison.splits.junction import Fit, Junction
from opscope.client.comparison.splits.parameters import Gap, assembled, gaps
from opscope.hooks.ops.record import Record, TensorEntry

_ENOUGH_TO_AVERAGE = 32
"""In a tensor of so many elements, noise moves the norm by far less than it moves the whole."""

Name = tuple[str, str, int]
"""A module's common name, its parameter's, and a number, since the paths in two models may be the same."""


@dataclass(slots=True, eq=False)
class Gradient:
    """Of one parameter."""

    record: Record
    whole: TensorEntry
    parts: dict[int, TensorEntry]
    """By rank of the split run."""
    time: int
    """The position of the last backward record that added to it."""
    gaps: list[Gap]
    failures: list[Gap]
    is_missing: bool = False

    @property
    def fails(self) -> bool:
        return self.is_missing or bool(self.failures)


class Flowing(NamedTuple):
    """How the gradient of an activation compares."""

    check: Check
    error: float
    """After each of the split run's pieces has been scaled to fit."""
    scales: list[float]
    """Those scales. Each rank's loss may be a mean over its own rows."""
    is_partial: bool


def gradients(
    plain: Sequence[Flow],
    split: Sequence[Flow],
    names: tuple[Mapping[str, str], Mapping[str, str]],
    noise: float,
    allowed: float,
) -> list[Gradient]:
    """Those of the plain run's first rank, in the order of the backward pass."""
    flow, wholes, parts = plain[0], _by_rank(plain, names[0]), _by_rank(split, names[1])
    own = [*_named(flow, names[0])]
    has_same_names = bool(parts) and parts.keys() <= wholes.keys()
    # A gradient that should be 0 is noise, and so may all of its terms be.
    least = noise / allowed * 4 * statistics.median([_rms(entry) for _, _, entry in own] or [0.0])
    found = []
    for name, record, entry in own:
        time, maker = flow.last_share(record) or (len(flow.trace), None)
        whole = assembled(wholes[name])
        gradient = Gradient(record, entry, parts[name], time, [], [])
        found.append(gradient)
        if whole:
            terms = max(_gain(flow, maker, whole) * (whole.norm or 0), least * math.sqrt(_size(whole)))
            gradient.gaps = gaps(whole, parts[name], terms, allowed) if parts[name] else []
            moved = allowed / 3 if _size(whole) >= _ENOUGH_TO_AVERAGE else allowed
            gradient.failures = [
                gap for gap in gradient.gaps if gap.error > allowed * gap.gain or gap.shift > moved * gap.gain
            ]
            gradient.is_missing = has_same_names and not parts[name] and (whole.norm or 0) > allowed * terms
    return sorted(found, key=lambda gradient: gradient.time)


def first_wrong(gradients: Sequence[Gradient], allowed: float) -> Gradient | None:
    """Clipping turns one wrong gradient into a wrong scale of all the others, which is not the cause."""
    wrong = [each for each in gradients if each.fails]
    scales = [each.failures[0].scale if each.failures else None for each in wrong]
    known = [scale for scale in scales if scale]
    if 2 * len(known) > len(gradients) and len(wrong) > 0.8 * len(gradients):
        usual = statistics.median(known)
        for each, scale in zip(wrong, scales, strict=True):
            if not scale or abs(scale / usual - 1) > max(allowed, 0.01):
                return each
    return wrong[0] if wrong else None


def first_wrong_activation(checks: Sequence[Check], before: int, allowed: float) -> Flowing | None:
    """Where the unbroken run of wrong gradients begins that reaches the position `before`, if one does."""
    firsts = {check.crossing.activation: check for check in reversed(checks)}
    reached = (each for x, each in firsts.items() if x.gradient and x.gradient_time <= before)
    trail = sorted(reached, key=lambda check: check.crossing.activation.gradient_time)
    top = next(filter(None, map(_flowing, trail)), None)
    if top is None:
        return None
    if top.error > allowed or _differ(min(top.scales), max(top.scales), allowed):
        return top
    found = None
    for flowing in filter(None, map(_flowing, reversed(trail))):
        if flowing.error <= allowed and not _differ(flowing.scales[0], top.scales[0], allowed):
            break
        found = flowing._replace(scales=[scale / (top.scales[0] or 1) for scale in flowing.scales])
    return found


def _flowing(check: Check) -> Flowing | None:
    """Rows are paired as they were in the forward pass."""
    fit, junction, gradient = check.fit, check.junction, check.crossing.activation.gradient
    if not (fit and fit.reading and fit.partners is not None and gradient) or check.fails or fit.is_lacking:
        return None
    reading = fit.reading
    taken = 1 if reading.how == "summed" else None  # Each term of a sum gets the whole gradient.
    pieces = [[each.gradient for each in piece[:taken]] for piece in junction.pieces(reading)]
    if not all(entry and entry.content_id for entry in itertools.chain([gradient], *pieces)):
        return None
    expected = reading.rows([gradient])
    rows = [reading.rows([*filter(None, entries)]) for entries in pieces]
    error, scales = _rescaled(expected, np.concatenate(rows)[fit.partners], junction, fit)
    is_partial = False
    if len(rows) > 1 and all(each.shape == expected.shape for each in rows):
        is_partial = _rescaled(expected, np.sum(rows, 0), junction, fit)[0] < error / 4
    return Flowing(check, error, scales, is_partial) if scales else None


def _rescaled(expected: Matrix, got: Matrix, junction: Junction, fit: Fit) -> tuple[float, list[float]]:
    assert fit.reading and fit.partners is not None
    _, pieces = np.unique(junction.piece_numbers(fit.reading, fit.partners), return_inverse=True)
    sizes = np.bincount(pieces, norms(expected) ** 2)
    products = np.bincount(pieces, np.einsum("ij,ij->i", expected, got, dtype=np.float64))
    scales = products / np.where(sizes > 0, sizes, 1)
    apart = np.linalg.norm(norms(got - scales[pieces, None] * expected))
    return float(apart / (np.linalg.norm(norms(got)) or 1)), scales[sizes > 0].tolist()


def _differ(x: float, y: float, allowed: float) -> bool:
    return abs(x - y) > allowed * max(abs(x), abs(y))


def _named(flow: Flow, names: Mapping[str, str]) -> Iterator[tuple[Name, Record, TensorEntry]]:
    seen: Counter[tuple[str, str]] = Counter()
    for record in flow.gradients:
        for entry in filter(None, record.grad_inputs):
            seen[name := (names[record.module], str(record.kwargs.get("parameter")))] += 1
            yield (*name, seen[name]), record, entry


def _by_rank(flows: Sequence[Flow], names: Mapping[str, str]) -> dict[Name, dict[int, TensorEntry]]:
    entries: dict[Name, dict[int, TensorEntry]] = defaultdict(dict)
    for flow in flows:
        for name, _, entry in _named(flow, names):
            entries[name][flow.rank] = entry
    return entries


def _gain(flow: Flow, maker: Record | None, whole: TensorEntry) -> float:
    """How many times larger the gradient would be if its terms did not cancel."""
    if maker is None:
        return 1.0
    shares = ((n, x) for n, x in enumerate(maker.grad_inputs) if x and x.norm and x.shape == whole.shape)
    return max((growth(maker, flow.call_of(maker), n, share).gain for n, share in shares), default=1.0)


def _size(entry: TensorEntry) -> int:
    return math.prod(entry.shape)


def _rms(entry: TensorEntry) -> float:
    return (entry.norm or 0) / math.sqrt(_size(entry) or 1)
