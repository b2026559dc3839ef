"""Judges one pass of a compiled graph against its float64 replay. See docs/compile.md.

A region is many ops, so its allowance is measured: the graph is replayed with each node erring as a correct
kernel may, and an element may be a few times as far out as it moves. Replays are added while a doubt remains.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.accuracy.pair import Mismatch, Pair, paired
from opscope.hooks.auditing.gaps import ILL_CONDITIONED
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.results import Evidence
from opscope.hooks.frameworks.graphs import GraphReplay
from opscope.hooks.frameworks.replayer import NoReference
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.tensors.formats import FLOAT32_EPS, is_mask, limits_of

_SEEDS = 8
"""Each is replayed with both signs, so that one of the two crosses any step that a value lies beside."""
_MARGIN = 4.0
"""Of an element's sensitivity. scripts/bench/compiled.py prints how much of it correct programs use."""
_ULPS = 2.0
_BIAS_ULPS = 0.6  # A constant that is rounded to the dtype is off by up to half an ulp.
_STANDARD_ERRORS = 4.0
_FEWEST_FOR_BIAS = 8
_NEIGHBOURS = 64


def judge_graph(call: OpCall, got: Results, replay: GraphReplay) -> Judgement:
    with np.errstate(all="ignore"):
        try:
            checks = [_Check(call, pair) for pair in paired(call, got, replay.run(call))]
        except Mismatch as error:
            return Judgement(HIGHEST_SCORE, fault=Fault("wrong", str(error)))
        doubtful = [check for check in checks if check.score > 1]
        for results in _erring_replays(call, replay) if doubtful else ():
            for check in doubtful:
                check.learn(results)
            del results
            if not (doubtful := [check for check in doubtful if check.score > 1]):
                break
        worst = max(checks, key=lambda check: check.score, default=None)
        if worst and doubtful:
            return Judgement(min(worst.score, HIGHEST_SCORE), fault=worst.fault())
    return Judgement(worst.score if worst else 0.0)


def _erring_replays(call: OpCall, replay: GraphReplay) -> Iterator[Results]:
    failures = 0
    for seed in range(1, _SEEDS + 1):
        for signed in (seed, -seed):
            try:
                yield replay.run(call, signed)
            except (RuntimeError, IndexError) as error:  # The errors have left an op's domain.
                if (failures := failures + 1) > _SEEDS:
                    raise NoReference(ILL_CONDITIONED, str(error).partition("\n")[0]) from error
        if seed == 1:
            yield replay.run_as_stored(call)


class _Check:
    """One tensor, with how far each of its elements has moved in the replays so far."""

    def __init__(self, call: OpCall, pair: Pair) -> None:
        self._call, self._pair, self._limits = call, pair, limits_of(pair.got.dtype)
        self._got, self._expected = pair.rows(pair.got), pair.rows(pair.expected)
        self._sensitivity = np.zeros(self._got.shape, np.float32)
        self._moves: list[Array] = []
        """Those of the pair's sample, one array for each replay."""
        self._measure()

    def learn(self, results: Results) -> None:
        pair = self._pair
        moved = pair.counterpart(results)
        if moved is None or moved.shape != pair.got.shape:
            return
        rows = pair.rows(moved)
        for block in pair.blocks():
            known = self._sensitivity[block]
            np.maximum(known, _distance(rows[block], self._expected[block]), out=known, casting="unsafe")
        self._moves.append(np.nan_to_num(pair.sampled(moved) - pair.sample[1], posinf=0, neginf=0))
        self._measure()

    def fault(self) -> Fault:
        pair, everything = self._pair, slice(None)
        allowed = self._allowance(everything)
        ratios = self._ratios(everything, allowed)
        if outside := int(np.count_nonzero(ratios > 1)):
            verb = "is outside its allowance" if self._limits else "must be exact, and differs"
            message = f"{pair.name} {verb} in {outside:,} of {pair.got.size:,} elements"
        else:  # No element is out by itself, so the evidence is set against half of the bias.
            direction = "large" if self._scale > 0 else "small"
            message = f"{pair.name} is {abs(self._scale):.2%} too {direction} on average"
            allowed = np.maximum(np.abs(self._scale * self._expected) / 2, allowed / 2)
            ratios = self._ratios(everything, allowed)
        allowed = pair.from_rows(np.nan_to_num(allowed, posinf=np.inf))
        worst = pair.worst(pair.from_rows(ratios), allowed)
        excess = self.score if self.score < HIGHEST_SCORE else None
        return Fault("wrong", message, worst, excess, Evidence(self._call, pair.expected, allowed))

    def _measure(self) -> None:
        blocks = (self._ratios(block, self._allowance(block)).max() for block in self._pair.blocks())
        self.score = max(float(max(blocks, default=0.0)), self._bias())

    def _allowance(self, block: slice) -> Array:
        sensitivity = self._sensitivity[block].astype(np.float64)
        if not self._limits:
            return _MARGIN * sensitivity
        # A few replays may by chance leave one element still. Its neighbours tell what it could have done.
        neighbours = sensitivity[:, :: max(1, sensitivity.shape[1] // _NEIGHBOURS)]
        typical = np.median(np.where(np.isfinite(neighbours), neighbours, 0), axis=1, keepdims=True)
        size = np.nan_to_num(np.abs(self._expected[block]), posinf=0)
        rounding = _ULPS * (self._limits.eps * size + self._limits.smallest_kept)
        allowed: Array = np.maximum(_MARGIN * np.maximum(sensitivity, typical), rounding)
        return allowed

    def _ratios(self, block: slice, allowed: Array) -> Array:
        got, expected = self._got[block], self._expected[block]
        distance = _distance(got, expected)
        ratios: Array = np.where((distance == 0) | np.isinf(allowed), 0, distance / allowed)
        if self._limits and np.isinf(distance).any():
            overflows = ~np.isfinite(got) & (np.abs(expected) + allowed > self._limits.largest)
            ratios[overflows & np.isfinite(expected)] = 0
            if self._call.backward:  # Formulas that are equal for finite values spread a NaN differently.
                ratios[np.isinf(distance) if _takes_nan(self._call) else ~np.isfinite(expected)] = 0
        return ratios

    def _bias(self) -> float:
        """In 16 bits: the elements' common scale error, as a multiple of what rounding explains."""
        pair, limits = self._pair, self._limits
        if not limits or limits.eps <= FLOAT32_EPS or pair.got.dtype.kind == "c":
            return 0.0
        got, expected = pair.sample
        usable = np.isfinite(got) & np.isfinite(expected) & (expected != 0) & ~is_mask(expected)
        # Equal values round alike, so they count once.
        chosen = np.flatnonzero(usable)[np.unique(expected[usable], return_index=True)[1]]
        if chosen.size < _FEWEST_FOR_BIAS:
            return 0.0
        errors, expected = (got - expected)[chosen], expected[chosen]
        moves = np.array([move[chosen] for move in self._moves] or [np.zeros(chosen.size)])
        noise = np.maximum(np.abs(moves).max(axis=0), limits.eps * np.abs(expected) + limits.smallest_kept)
        weights = expected / np.maximum(noise, np.median(noise)) ** 2
        weights /= weights @ expected
        self._scale = float(weights @ errors)
        chance = np.linalg.norm(weights * (errors - self._scale * expected))
        shared = np.abs(moves @ weights).max()
        limit = _BIAS_ULPS * limits.eps + _STANDARD_ERRORS * chance + _MARGIN / 2 * shared
        return float(abs(self._scale) / limit) if math.isfinite(limit) else 0.0


def _distance(values: Array, expected: Array) -> Array:
    """0 where both are the same NaN or Inf, and infinite where only one is."""
    wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)
    distance: Array = np.abs(wide - expected)
    if values.dtype.kind in "iu":  # Large integers that differ may be equal in float64.
        distance = np.maximum(distance, values != expected)
    elif not np.isfinite(distance.sum()):
        alike = (wide == expected) | (np.isnan(wide) & np.isnan(expected))
        distance = np.where(alike, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
    return distance


def _takes_nan(call: OpCall) -> bool:
    inputs = (np.isnan(array).any() for array in call.inputs if limits_of(array.dtype))
    gradients = (not np.isfinite(array).all() for array in call.grad_outputs or () if array is not None)
    return any(inputs) or any(gradients)
