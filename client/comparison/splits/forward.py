"""Judges the tensors that pass between modules in one step's forward passes.

A tensor may differ because the split run holds it in a form that is not understood. So a difference counts
only if it lasts: if what is made from it agrees, it is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opscope.client.comparison import allowance
from opscope.client.comparison.error_model import SLACK_AFTER_DIVERGENCE
from opscope.client.comparison.result import Status
from opscope.client.comparison.splits.flow import Activation, Boundary, Crossing, Flow
from opscope.client.comparison.splits.junction import Fit, Habits, Junction

_WORST_ROW = 1.5
"""How much further apart than a tensor its worst row may be. Twice that for a narrow one."""
_NARROW = 8


@dataclass(slots=True, eq=False)
class Check:
    """One tensor of the plain run, at one boundary."""

    crossing: Crossing
    junction: Junction
    sources: tuple[Check, ...]
    allowed: float
    allowed_peak: float
    fit: Fit | None = None
    """None if it could not be measured."""
    fails: bool = False
    noise: tuple[float, float] = (0.0, 0.0)
    """The error and the peak that it hands on, leaving out a failure."""
    later: float | None = None
    """The largest error among what is made from it. None if nothing of that was measured."""
    status: Status = "unchecked"
    origin: Check | None = None
    """Where the difference that it has began."""
    worst: float = 0.0
    """The largest error since then."""
    flips: bool = False
    """Whether it agrees only but for rows that a router sent elsewhere."""

    @property
    def error(self) -> float:
        return self.fit.error if self.fit else 0.0

    @property
    def is_partial(self) -> bool:
        return bool(self.fit and self.fit.reading and self.fit.reading.how == "summed" and not self.fails)


class Weights(NamedTuple):
    """How far apart the two runs' weights may rightly be."""

    step: float
    """Of any quantisation."""
    noise: float = 0.0
    unsettled: frozenset[str] = frozenset()
    """The modules with a parameter whose gradient is mere noise, on which Adam takes whole steps."""


class Forward:
    def __init__(
        self, plain: Sequence[Flow], split: Sequence[Flow], habits: Habits, weights: Weights
    ) -> None:
        self._plain, self._split, self._habits, self._weights = plain, split, habits, weights
        self._step, self._so_far = weights.step, weights.noise
        self.rounding = 0.0
        """The coarsest in either run."""
        self.checks: list[Check] = []
        self._junctions: dict[Boundary, tuple[Junction, float] | None] = {}
        self._alike: dict[object, Junction] = {}
        self._known: dict[tuple[Junction, Activation], Check] = {}
        self._nearest: dict[Crossing, tuple[Check, ...]] = {}
        self._noises: dict[Junction, tuple[float, float]] = {}

    @property
    def noise(self) -> float:
        return max(self._so_far, self.rounding)

    def measure(self) -> Iterator[Check]:
        for flow in self._plain:
            crossings = (each for at_one in flow.crossings.values() for each in at_one)
            for crossing in sorted(crossings, key=lambda each: each.order):
                if crossing.activation.time <= self._habits.ends[0][flow.rank]:
                    yield from self._cross(flow, crossing)

    def conclude(self) -> None:
        for check in reversed(self.checks):
            lasting = check.later if check.fit is None or check.fails else check.error
            if check.fails and (check.later is None or check.later > check.error / SLACK_AFTER_DIVERGENCE):
                check.status, lasting = "begins", math.inf
            for source in check.sources if lasting is not None else ():
                source.later = max(source.later or 0.0, lasting or 0.0)
        for check in self.checks:
            self._trace_back(check)

    def _cross(self, flow: Flow, crossing: Crossing) -> Iterator[Check]:
        behind = (check for source in crossing.stretch.sources for check in self._nearest.get(source, ()))
        sources = self._nearest[crossing] = tuple(dict.fromkeys(behind))
        if found := self._junction(crossing.boundary):
            key = found[0], crossing.activation
            if key not in self._known:
                self._known[key] = self._checked(flow, crossing, sources, *found)
                self.checks.append(self._known[key])
                yield self._known[key]
            self._nearest[crossing] = (self._known[key],)

    def _junction(self, boundary: Boundary) -> tuple[Junction, float] | None:
        """With the split run's rounding on the way there. Nested modules often hand on the same tensors."""
        if boundary not in self._junctions:
            plain = [each.activation for flow in self._plain for each in flow.crossings.get(boundary, ())]
            crossings = [flow.crossings.get(boundary, []) for flow in self._split]
            ranks = [[each.activation for each in rank] for rank in crossings]
            self._junctions[boundary] = None
            if any(ranks):
                key = tuple(plain), *map(tuple, ranks)
                junction = self._alike.setdefault(key, Junction(plain, ranks, self._habits))
                self._junctions[boundary] = junction, max(x.stretch.rounding for r in crossings for x in r)
        return self._junctions[boundary]

    def _checked(
        self, flow: Flow, crossing: Crossing, sources: tuple[Check, ...], junction: Junction, eps: float
    ) -> Check:
        stretch, activation = crossing.stretch, crossing.activation
        rounding = allowance.rounding_of(max(eps, stretch.rounding))
        self.rounding = max(self.rounding, rounding)
        # Where a filter or a pipe hides what made it, it may come from anything earlier.
        least = self._weights.noise if sources else self._so_far
        if crossing.boundary.module in self._weights.unsettled and crossing.boundary.way == "out":
            least = max(least, allowance.UNSETTLED)
        handed = [max([least, *(source.noise[n] for source in sources)]) for n in (0, 1)]
        allowed, peak = (allowance.forward(each, rounding, stretch.gain, self._step) for each in handed)
        peak *= _WORST_ROW * (2 if activation.entry.shape[-1] < _NARROW else 1)
        check = Check(crossing, junction, sources, allowed, peak)
        _choose_fit(check, handed[0] + rounding if activation.time >= flow.first_choice else 0.0)
        if check.fit is None or check.fails:
            check.noise = 2 * (handed[0] + rounding), 2 * (handed[1] + rounding)
        else:  # A call may depend on earlier ones, through a cache that only the split run has.
            error, peak = self._noises.get(junction, (0.0, 0.0))
            check.noise = self._noises[junction] = max(error, check.error), max(peak, check.fit.peak)
            self._so_far = max(self._so_far, check.error)
        return check

    def _trace_back(self, check: Check) -> None:
        inherited = max(check.sources, key=lambda source: source.worst, default=None)
        if inherited and inherited.origin:
            check.origin, check.worst = inherited.origin, max(inherited.worst, check.error)
            is_second = check.error > self._second_fault(inherited.worst)
            if check.fit and not (is_second and check.status == "begins"):
                check.status = "inherits" if check.fails or check.error > self.rounding else "agrees"
        elif check.fit and not check.fails:
            check.status = "amplifies" if check.flips else "agrees"
        if check.status == "begins":
            check.origin, check.worst = check, check.error

    def _second_fault(self, worst: float) -> float:
        """The error past which a tensor has a fault of its own, beside the one that it inherits."""
        if self._step:
            return allowance.forward(worst, self.rounding, 1.0, self._step)
        return SLACK_AFTER_DIVERGENCE * worst


def _choose_fit(check: Check, routed_noise: float) -> None:
    """The first reading that fits, or else the nearest. `routed_noise` is that of any router before it."""
    misfits = []
    for fit in check.junction.fits(check.crossing.activation, check.allowed_peak):
        if _is_within(fit, check):
            check.fit = fit
            return
        misfits.append(fit)
    if misfits:
        # Across the last axis, rows are short and many, so even wrong ones have a near one.
        check.fit = fit = min(
            misfits, key=lambda each: (bool(each.reading and each.is_crosswise), each.error)
        )
        rows = len(fit.errors)
        flipped = allowance.flipped_rows(routed_noise, rows, rows * len(check.junction.plain))
        check.flips = _is_within(Fit(np.sort(fit.errors)[: rows - flipped]), check)
        check.fails = not check.flips


def _is_within(fit: Fit, check: Check) -> bool:
    estimate = 1 if check.junction.has_values else allowance.ESTIMATE_SPREAD
    return fit.error <= estimate * check.allowed and fit.peak <= check.allowed_peak
