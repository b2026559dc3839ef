"""The judge of collectives, on contributions that are made by hand."""

import functools

import ml_dtypes
import numpy as np
import pytest

from opscope.hooks.auditing.digests import Contribution, Piece, digest_of
from opscope.hooks.auditing.ranks.collectives import judge_collective

RANKS = tuple(range(8))


def judged(parts, result, reductions=("sum",) * 8):
    shapes = ((result.shape, result.dtype.name),)
    got = [Piece(0, RANKS, 0, 0, digest_of(result, 1024))]
    others = {
        rank: Contribution(
            0, "0", RANKS, rank, "all_reduce", how, {0: digest_of(part, 1024)}, got, shapes, shapes
        )
        for rank, (part, how) in enumerate(zip(parts, reductions, strict=False))
    }
    return judge_collective(others[0], others)


def parts_of(size, dtype=np.float32):
    generator = np.random.default_rng(size)
    scales = np.exp(generator.normal(size=size) * 2)
    return [(generator.normal(1, size=size) * scales).astype(dtype) for _ in RANKS]


def summed(parts):
    return functools.reduce(np.add, parts)


@pytest.mark.parametrize("size", [7, 100_001])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_sum_in_any_order_passes(size, dtype):
    parts = parts_of(size, dtype)
    for result in (summed(parts), summed(parts[::-1]), summed(parts[:4]) + summed(parts[4:])):
        assert judged(parts, result).score <= 1


@pytest.mark.parametrize("size", [7, 100_001])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda parts: summed(parts[:-1]), "is not the sum of what 8 ranks put in"),
        (lambda parts: summed(parts) / 8, "it is 0.125 times that"),
        (lambda parts: parts[3], "it is rank 3's part alone"),
        (lambda parts: summed(parts).astype(ml_dtypes.bfloat16).astype(np.float32), "is not the sum"),
        (lambda parts: np.append(summed(parts)[:-1], parts[0][-1]), "is not the sum"),
        (lambda parts: np.roll(summed(parts), 1024), "is not the sum"),
    ],
    ids=["a rank is left out", "mean", "never reduced", "coarse", "the last element", "misplaced"],
)
def test_a_wrong_sum_is_found(size, fault, words):
    parts = parts_of(size)
    assert words in judged(parts, fault(parts)).fault.message


def test_ranks_that_ask_for_different_reductions_are_found():
    parts = parts_of(7)
    message = judged(parts, summed(parts), ("sum",) * 7 + ("max",)).fault.message
    assert message == "rank 0 called all_reduce (sum), and rank 7 all_reduce (max)"


def test_a_collective_is_not_judged_without_every_ranks_part():
    parts = parts_of(7)
    judgement = judged(parts[:7], summed(parts[:7]))
    assert (judgement.score, judgement.detail) == (None, "rank 7 did not record the same collectives")
