"""Judges what a rank took out of a collective against what the ranks put in."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.digests import Contribution, Digest, Piece
from opscope.hooks.auditing.gaps import COLLECTIVE
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.ranks.contributions import LINEAR
from opscope.hooks.auditing.results import Worst
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.formats import limits_of

_DEVIATIONS = 6.0
"""By Hoeffding's bound, errors with random signs add up to more than this many of their norm once in 3e7."""
_REDUCTIONS = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_NOUNS = {"avg": "mean", "min": "minimum", "max": "maximum"}


def judge_collective(own: Contribution, others: Mapping[int, Contribution]) -> Judgement:
    """`others` are the contributions to the same call, by rank, with `own` among them."""
    if missing := [rank for rank in own.ranks if rank not in others]:
        return Judgement(reason=COLLECTIVE, detail=f"rank {missing[0]} did not record the same collectives")
    if unread := [rank for rank, other in others.items() if not other.op]:
        return Judgement(reason=COLLECTIVE, detail=f"rank {unread[0]} had no results to read in time")
    for rank, other in others.items():
        if (other.op, other.reduction) != (own.op, own.reduction):
            return _wrong(f"rank {own.rank} called {_name(own)}, and rank {rank} {_name(other)}")
    worst = Judgement(0.0)
    for piece in own.got:
        given = [others[rank].gave.get(piece.slot) for rank in piece.sources]
        digests = [d for d in given if d and (d.size, d.dtype) == (piece.digest.size, piece.digest.dtype)]
        if len(digests) < len(given):
            return _wrong(f"the ranks disagree on the size or the dtype of output {piece.position}")
        with np.errstate(all="ignore"):
            judgement = _reduced(own, piece, digests) if own.reduction else _moved(piece, digests[0])
        if judgement.score is None:
            return judgement
        worst = max(worst, judgement, key=lambda each: (bool(each.fault), each.score or 0))
    return worst


def _moved(piece: Piece, given: Digest) -> Judgement:
    if piece.digest.hash == given.hash:
        return Judgement(0.0)
    stretch = f"{piece.digest.size:,} elements of output {piece.position} from element {piece.offset:,} on"
    return _wrong(f"the {stretch} are not those that rank {piece.sources[0]} put in")


def _reduced(own: Contribution, piece: Piece, given: list[Digest]) -> Judgement:
    got, reduction, count = piece.digest, own.reduction, len(given)
    limits, folded = limits_of(got.dtype), got.norms is not None
    foldable = limits is not None and reduction in LINEAR
    if reduction not in _REDUCTIONS or (folded and not foldable) or (reduction == "avg" and not limits):
        return Judgement(reason=COLLECTIVE, detail=f"there is no check for this {reduction} of {got.dtype}")
    if not got.size:
        return Judgement(0.0)
    parts = [each.values.astype(np.float64) if limits else each.values for each in given]
    divisor = count if reduction == "avg" else 1
    expected = functools.reduce(_REDUCTIONS[reduction], parts)
    if limits is None:
        scores, allowance = np.where(got.values == expected, 0.0, HIGHEST_SCORE), np.zeros(got.size)
    else:
        expected = expected / divisor
        # Each rank's step may round in the tensor's own dtype, by half an eps of the largest partial result.
        reach = _reach(given, parts, expected, reduction)
        rows = -(-got.size // got.values.size)
        rounding = min(_DEVIATIONS, math.sqrt(rows)) * limits.eps / 2 * reach / divisor
        allowance = (count + int(folded)) * (rounding + rows * limits.smallest_kept)
        if reduction in ("min", "max"):
            allowance = np.zeros(got.size)
        scores = _scores(got.values.astype(np.float64), expected, allowance, reach > limits.largest / 2)
        if reduction in ("min", "max"):  # Back ends differ in whether a NaN wins.
            scores[np.isnan(expected)] = 0
    at = int(np.argmax(scores))
    givers = "the rank" if count == 1 else f"{count} ranks"
    result = f"the {_NOUNS.get(reduction, reduction)} of what {givers} put in"
    if scores[at] <= 1:
        overflows = not np.isfinite(got.values).all() and all(np.isfinite(part).all() for part in parts)
        fault = Fault("nonfinite", f"{result} overflows {got.dtype}, though each part is finite")
        return Judgement(float(scores[at]), fault=fault if overflows else None)
    message = f"output {piece.position} is not {result}"
    message += _likeness(got.values.astype(np.float64), expected, parts, piece.sources)
    worst, shape = None, own.outputs[piece.position][0]
    if not folded and math.prod(shape) == got.size:
        index = tuple(map(int, np.unravel_index(at, shape)))
        values = float(got.values[at]), float(expected[at]), float(allowance[at])
        worst = Worst("output", piece.position, index, *values)
    score = min(float(scores[at]), HIGHEST_SCORE)
    return Judgement(score, fault=Fault("wrong", message, worst, score if score < HIGHEST_SCORE else None))


def _reach(given: list[Digest], parts: list[Array], expected: Array, reduction: str) -> Array:
    """A bound on the size of the partial results. For a fold, on the norm of those in each sum."""
    if reduction not in LINEAR:
        return np.asarray(np.abs(expected))
    sizes = [
        np.abs(part) if each.norms is None else each.norms for each, part in zip(given, parts, strict=True)
    ]
    return np.asarray(np.sum(sizes, axis=0))


def _scores(got: Array, expected: Array, allowance: Array, may_overflow: Array) -> Array:
    scores = np.nan_to_num(np.abs(got - expected) / allowance, nan=HIGHEST_SCORE, posinf=HIGHEST_SCORE)
    excused = (got == expected) | (~np.isfinite(got) & (may_overflow | ~np.isfinite(expected)))
    return np.where(excused, 0.0, scores)


def _likeness(got: Array, expected: Array, parts: list[Array], ranks: tuple[int, ...]) -> str:
    """What the result looks like, where that is plain."""
    factor = np.dot(got, expected) / np.dot(expected, expected)
    guesses = {f"rank {rank}'s part alone": part for rank, part in zip(ranks, parts, strict=True)}
    guesses[f"{factor:.4g} times that"] = factor * expected
    error = np.linalg.norm(got - expected)
    close = {
        name: off
        for name, values in guesses.items()
        if (off := float(np.linalg.norm(got - values))) < error / 50
    }
    return f": it is {min(close, key=close.__getitem__)}" if close else ""


def _name(contribution: Contribution) -> str:
    return f"{contribution.op} ({contribution.reduction})" if contribution.reduction else contribution.op


def _wrong(message: str) -> Judgement:
    return Judgement(HIGHEST_SCORE, fault=Fault("wrong", message))
