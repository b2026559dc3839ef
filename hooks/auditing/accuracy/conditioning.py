"""The scale of a composite: how far its results move when each value on its way moves by one rounding.

It needs only a way to replay the call, so it serves any function.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opscope.hooks.auditing.accuracy.allowance import REPLAYS, Scale
from opscope.hooks.auditing.accuracy.op_class import terms_of
from opscope.hooks.auditing.accuracy.pair import Pair, row_sizes
from opscope.hooks.auditing.accuracy.precision import finite_sizes, has_exact_operands, widened
from opscope.hooks.auditing.accuracy.signs import random_signs
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS, accumulator_eps, limits_of

Replay = Callable[[OpCall, float], Results]
"""Replays a float64 call, with the given relative noise on its intermediate values."""

_CHUNK = 8**5
_BLOCK_LENGTHS = tuple(8**power for power in (0, 0, 5, 3, 4, 2, 1, 0))
_ROUNDS = (1, 2, 4, 8, 16, REPLAYS)
"""How many replays there are before each estimate."""
_FINEST = 2.0**-52
_GRID_ROUNDINGS = 5


def sensitivities(
    call: OpCall, traits: Traits, eps: float, replay: Replay, pairs: Collection[Pair]
) -> Iterator[dict[Pair, Scale]]:
    """Better and better estimates, the same each time, of the moves for each unit of relative perturbation.

    `eps` is the precision of the perturbation. The caller may take pairs out of `pairs` between estimates.
    """
    moves = {pair: _Moves(pair, traits.signs and not call.backward) for pair in pairs}
    noise = eps / 2
    for number in range(REPLAYS):
        try:
            results = replay(_perturbed(call, traits, eps, number), noise)
        except Exception:  # The perturbation has left the op's domain, as by making a matrix singular.
            continue
        defined = [moves[pair].add(results) for pair in pairs]
        if not any(defined):
            noise = 0  # Its formula compares values for equality, as the gradient of a maximum does.
        del results
        if number + 1 in _ROUNDS:
            yield {pair: moves[pair].scale(eps / 2, bool(terms_of(call, traits, pair.got))) for pair in pairs}


class _Moves:
    def __init__(self, pair: Pair, signs: bool) -> None:
        self._pair, self._signs = pair, signs
        self._squares = pair.rows(np.zeros_like(pair.got, np.float64))
        self._samples: list[Array] = []

    def add(self, results: Results) -> bool:
        """Says whether the replay had any finite value for this pair."""
        pair = self._pair
        moved = pair.counterpart(results)
        if moved is None or moved.shape != pair.got.shape:
            return False
        moved = np.abs(moved) if self._signs else moved
        rows, expected = pair.rows(moved), pair.rows(pair.expected)
        for block in pair.blocks():
            squares = np.abs(rows[block] - expected[block]) ** 2
            self._squares[block] += np.where(np.isfinite(squares), squares, 0)
        sample = pair.sampled(moved)
        self._samples.append(np.nan_to_num(sample - pair.sample[1], posinf=0, neginf=0))
        return bool(np.isfinite(sample).any())

    def scale(self, perturbation: float, mixes: bool) -> Scale:
        pair, rows = self._pair, self._squares / (max(len(self._samples), 1) * perturbation**2)
        np.sqrt(rows, out=rows)
        expected = pair.rows(pair.expected)
        for block in pair.blocks():
            least = finite_sizes(expected[block])  # The result itself is rounded.
            if mixes:
                # A few replays may by chance leave one element still. Its row tells what it could have done.
                np.maximum(least, row_sizes(rows[block], expected[block]) / 2, out=least)
            np.maximum(rows[block], least, out=rows[block])
        return Scale(rows, [*self._samples])


def _perturbed(call: OpCall, traits: Traits, eps: float, number: int) -> OpCall:
    """The call in float64, with each input moved. That stands for the roundings that a replay cannot show."""
    # The second mirrors the first, so that one of them crosses any step that an input sits on.
    seed, direction = (0, -1) if number == 1 else (number, 1)
    generator = np.random.default_rng(seed)
    # A 16-bit op has a wider accumulator, so large partial sums are no excuse for it.
    block_length = _BLOCK_LENGTHS[number % len(_BLOCK_LENGTHS)] if eps <= FLOAT32_EPS else 1
    jitter = partial(_jittered, block_length=block_length, generator=generator)
    # One function takes its operands as they are, and its gradient's formula shows its own steps.
    input_eps = accumulator_eps(eps) if traits.elementary and has_exact_operands(call, eps) else eps
    inputs = [jitter(array, direction * input_eps / 2) for array in call.inputs]
    if traits.resamples and len(inputs) > 1:
        inputs[1] = _jittered_grid(call, direction * eps / 2, generator)
    gradients = replace(call, inputs=[]).mapped(lambda array: jitter(array, direction * eps / 2))
    return replace(gradients, inputs=inputs)


def _jittered_grid(call: OpCall, size: float, generator: np.random.Generator) -> Array:
    """A grid's points are shifted by 1 and rounded there. No rounding excuses sampling another pixel."""
    image, grid = call.inputs[:2]
    pixels = 2 / np.array(image.shape[:1:-1])
    distance = np.copysign(np.minimum(_GRID_ROUNDINGS * abs(size), pixels / 8), size)
    moved: Array = widened(grid) + distance * generator.choice([-1, 1], grid.shape)
    return moved


def _jittered(array: Array, size: float, block_length: int, generator: np.random.Generator) -> Array:
    wide = widened(array)
    if limits_of(array.dtype) is None:
        return wide
    flat = wide.ravel(order="K")
    size = np.copysign(max(abs(size), _FINEST), size)
    lower_end = -1 if flat.real.min(initial=0) == -1 else 1
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        factors = random_signs(chunk.size, block_length, generator) * np.float64(size) + 1
        # An exact 1 is often the end of a domain, and is seldom the result of rounding.
        np.multiply(chunk, factors, out=chunk, where=(chunk != 1) & (chunk != lower_end))
    return wide
