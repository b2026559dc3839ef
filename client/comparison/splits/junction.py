"""Measures the tensors that cross one boundary in the plain run against those in the split one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opscope.client.comparison.distance import distance
from opscope.client.comparison.rows import Floats, Indices, Match, Matrix, in_order, match
from opscope.client.comparison.splits.flow import Activation
from opscope.client.comparison.splits.readings import Reading, Shape, crosswise, readings

Piece = tuple[Activation, ...]
"""What a reading makes one matrix of: a tensor from each rank of a group."""


class Fit(NamedTuple):
    """How well one reading gives back one plain tensor."""

    errors: Floats
    """Of each row."""
    reading: Reading | None = None
    """None for an estimate from summaries."""
    partners: Indices | None = None
    """Of each row, among the reading's."""
    is_lacking: bool = False
    """Whether the split run has no counterpart of some rows, though all of its own are right."""
    ranks: tuple[int, ...] = ()
    """Where each rank should have the whole tensor, those whose copy is wrong."""

    @property
    def error(self) -> float:
        return math.sqrt(float(np.mean(self.errors**2))) if len(self.errors) else 0.0

    @property
    def is_crosswise(self) -> bool:
        return self.reading is not None and self.reading.axis != -1

    @property
    def peak(self) -> float:
        return float(self.errors.max(initial=0))


@dataclass(slots=True)
class Habits:
    """What earlier boundaries have shown of how the run is split."""

    guesses: dict[tuple[int, int], Indices]
    """The partners that were last right, by the numbers of rows."""
    ends: tuple[Sequence[float], Sequence[float]]
    """For each rank of each run, the position after which nothing is compared."""
    is_replicated: bool = False
    """Whether all ranks have been seen to hold the whole data."""


class Junction:
    """It keeps figures for each row, and reads the values again when they are needed."""

    def __init__(self, plain: list[Activation], ranks: list[list[Activation]], habits: Habits) -> None:
        self.plain, self.ranks, self._habits = plain, ranks, habits
        self.has_values = all(each.entry.content_id for side in (plain, *ranks) for each in side)
        shapes = [each.entry.shape for each in plain]
        self._copies = [rank for rank in ranks if [each.entry.shape for each in rank] == shapes]
        self._ranks_differ = len({tuple(each.entry.content_id for each in rank) for rank in ranks}) > 1
        self._numbers = {activation: number for number, activation in enumerate(plain)}
        self._matches: dict[Reading, dict[Activation, Match]] = {}
        self._contained: dict[Reading, bool] = {}
        self.pieces = functools.cache(self._pieces)

    def fits(self, activation: Activation, tolerance: float) -> Iterator[Fit]:
        """The plainest first. `tolerance` is the error past which a row has no partner."""
        if not self.has_values:
            yield from self._estimates(activation)
            return
        replicas = self._as_replicas(activation, tolerance)
        if replicas and not replicas.ranks:
            self._habits.is_replicated = True
            yield replicas
            return
        for reading in self._readings(activation.entry.shape):
            if replicas and reading.how == "own" and self._habits.is_replicated:
                yield replicas
                continue
            partners, errors = self._matched(reading, tolerance)[activation]
            fit = Fit(errors, reading, partners)
            self._habits.is_replicated |= bool(replicas) and reading.how == "summed" and fit.peak <= tolerance
            yield fit
            if fit.peak > tolerance and self._is_contained(reading, tolerance):
                yield Fit(errors[errors <= tolerance], reading, partners, is_lacking=True)

    @property
    def is_in_order(self) -> bool:
        """Whether the split run has just the plain run's rows, or copies of them."""
        sizes = [sum(math.prod(each.entry.shape) for each in side) for side in (self.plain, *self.ranks)]
        return bool(self._copies) or sizes[0] == sum(sizes[1:])

    def split_rows(self, reading: Reading) -> Matrix:
        return np.concatenate([reading.rows([each.entry for each in p]) for p in self.pieces(reading)])

    def piece_numbers(self, reading: Reading, rows: Indices) -> Indices:
        """In which of the reading's pieces each of these rows lies."""
        ends = np.cumsum([reading.row_count(piece[0].entry.shape) for piece in self.pieces(reading)])
        return np.searchsorted(ends, rows, "right")

    def _readings(self, shape: Shape) -> list[Reading]:
        found = [reading for reading in readings(shape, len(self.ranks)) if self.pieces(reading)]
        found = [reading for reading in found if reading.how != "summed" or self._ranks_differ]
        if not found or found[0].how == "joined":
            found += [reading for reading in crosswise(shape) if self.pieces(reading)]
        # Where each rank has zeros in the place of the others' rows, they are terms of a sum.
        return sorted(found, key=lambda each: each.how != "summed") if len(self._copies) > 1 else found

    def _pieces(self, reading: Reading) -> list[Piece]:
        groups = reading.groups or [(rank,) for rank in range(len(self.ranks))]
        calls = (zip(*(self.ranks[rank] for rank in group), strict=False) for group in groups)
        return [piece for each in calls for piece in each if reading.fits([x.entry.shape for x in piece])]

    def _estimates(self, activation: Activation) -> Iterator[Fit]:
        number = self._numbers[activation]
        apart = [distance(activation.entry, rank[number].entry) for rank in self._copies]
        if errors := [min(each.error, 2.0) for each in apart if each]:
            yield Fit(np.array([max(errors)]))

    def _as_replicas(self, activation: Activation, tolerance: float) -> Fit | None:
        """The worst rank's fit, if the shapes allow that every rank has the whole tensor."""
        if len(self._copies) < 2:
            return None
        number, reading = self._numbers[activation], next(readings(activation.entry.shape, 1))
        rows = reading.rows([activation.entry])
        fits = [in_order(rows, reading.rows([rank[number].entry])).errors for rank in self._copies]
        peaks = [errors.max() for errors in fits]
        ranks = tuple(
            rank[0].rank for rank, peak in zip(self._copies, peaks, strict=True) if peak > tolerance
        )
        worst = int(np.argmax(peaks))
        before = itertools.takewhile(lambda p: p[0] is not self._copies[worst][number], self.pieces(reading))
        start = sum(reading.row_count(piece[0].entry.shape) for piece in before)
        return Fit(fits[worst], reading, start + np.arange(len(rows)), ranks=ranks)

    def _plain_rows(self, reading: Reading) -> dict[Activation, Matrix]:
        own = reading._replace(how="own")
        return {each: own.rows([each.entry]) for each in self.plain if own.fits([each.entry.shape])}

    def _matched(self, reading: Reading, tolerance: float) -> dict[Activation, Match]:
        if reading not in self._matches:
            ends = self._habits.ends[0]
            parts = {x: rows for x, rows in self._plain_rows(reading).items() if x.time <= ends[x.rank]}
            found = self._match(np.concatenate([*parts.values()]), self.split_rows(reading), tolerance)
            cuts = np.cumsum([len(rows) for rows in parts.values()])[:-1]
            matches = map(Match, np.split(found.partners, cuts), np.split(found.errors, cuts))
            self._matches[reading] = dict(zip(parts, matches, strict=True))
        return self._matches[reading]

    def _is_contained(self, reading: Reading, tolerance: float) -> bool:
        """Whether every row of the split run is among the plain run's."""
        if reading not in self._contained:
            ends = self._habits.ends[1]
            pieces = [piece for piece in self.pieces(reading) if piece[0].time <= ends[piece[0].rank]]
            rows = [reading.rows([each.entry for each in piece]) for piece in pieces]
            pool = np.concatenate([*self._plain_rows(reading).values()])
            errors = self._match(np.concatenate(rows), pool, tolerance).errors if rows else np.zeros(1)
            self._contained[reading] = bool(errors.max() <= tolerance)
        return self._contained[reading]

    def _match(self, rows: Matrix, pool: Matrix, tolerance: float) -> Match:
        guesses, key = self._habits.guesses, (len(rows), len(pool))
        is_in_order = len(rows) == len(pool) or (self._copies and len(rows) < len(pool))
        guess = guesses.get(key, np.arange(len(rows)) if is_in_order else None)
        found = match(rows, pool, tolerance, guess)
        if np.median(found.errors) <= tolerance:
            guesses[key] = found.partners
        return found
