"""An op's conditioning: how far its results move when everything that goes in moves by one rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS, limits_of

Replay = Callable[[OpCall, float], Results]
"""Replays a float64 call, with the given noise on its intermediate values."""

_BLOCK = 8**5
_RUNS = (1, 1, _BLOCK, 8**3, 8**4, 8**2, 8, 1)
_ROUNDS = (1, 2, 4, 8, 16, 28)
"""How many replays there are before each look at the errors."""


class Spread:
    """The root mean square, for each element of a pair, of its moves so far."""

    def __init__(self, pair: Pair, signs: bool) -> None:
        self._pair, self._signs = pair, signs
        self._squares = pair.rows(np.zeros_like(pair.got, np.float64))
        self._count = 0
        self.samples: list[Array] = []
        """The moves of the pair's sample, one array per replay."""

    def add(self, results: Results) -> None:
        pair = self._pair
        moved = pair.counterpart(results)
        if moved is None or moved.shape != pair.got.shape:
            return
        moved = np.abs(moved) if self._signs else moved
        rows, expected = pair.rows(moved), pair.rows(pair.expected)
        for block in pair.blocks():
            squares = np.abs(rows[block] - expected[block]) ** 2
            self._squares[block] += np.where(np.isfinite(squares), squares, 0)
        self._count += 1
        self.samples.append(np.nan_to_num(pair.sampled(moved) - pair.sample[1], posinf=0, neginf=0))

    def rows(self) -> Array:
        spread = self._squares / max(self._count, 1)
        return np.sqrt(spread, out=spread)


def jittered_replays(
    call: OpCall, traits: Traits, eps: float, replay: Replay
) -> Iterator[tuple[Results, bool]]:
    """Replays with fresh jitter, each with whether it ends a round. They are the same for the same call."""
    for number in range(_ROUNDS[-1]):
        # The second mirrors the first, so that one of them crosses any step that an input sits on.
        seed, size = (0, -eps / 2) if number == 1 else (number, eps / 2)
        generator = np.random.default_rng(seed)
        # A sum term by term rounds its partial sums, which are large where neighbours share a sign. Moving
        # neighbours together shows that. A 16-bit op has a wider accumulator, so it gets no such excuse.
        run = _RUNS[number % len(_RUNS)] if eps <= FLOAT32_EPS else 1
        jittered = call.mapped(partial(_jittered, size=size, run=run, generator=generator))
        if traits.ties or traits.moves:  # Jitter would change what they pick.
            jittered, size = replace(jittered, inputs=[widened(array) for array in call.inputs]), 0
        if (traits.per_channel or (traits.adds and not traits.pointwise)) and eps >= FLOAT32_EPS:
            jittered = replace(jittered, template=_with_float32_factors(call.template))
        if traits.resamples and len(call.inputs) > 1:
            jittered.inputs[1] = _jittered_grid(call, size, generator)
        try:
            yield replay(jittered, abs(size)), number + 1 in _ROUNDS
        except Exception:  # Jitter has left the op's domain, as by making a matrix singular.
            continue


def _with_float32_factors(template: Any) -> Any:
    def rounded(value: Any) -> Any:
        return float(np.float32(value)) if type(value) is float and 0.5 < value < 1 else value

    args, kwargs = template
    return tuple(map(rounded, args)), {name: rounded(value) for name, value in kwargs.items()}


def _jittered_grid(call: OpCall, size: float, generator: np.random.Generator) -> Array:
    """A grid's points are shifted by 1 and rounded there. No rounding excuses sampling another pixel."""
    image, grid = call.inputs[:2]
    pixels = 2 / np.array(image.shape[:1:-1])
    moves = np.copysign(np.minimum(5 * abs(size), pixels / 8), size) * generator.choice([-1, 1], grid.shape)
    moved: Array = widened(grid) + moves
    return moved


def _jittered(array: Array, size: float, run: int, generator: np.random.Generator) -> Array:
    wide = widened(array)
    if limits_of(array.dtype) is None:
        return wide
    flat = wide.ravel(order="K")
    size = np.copysign(max(abs(size), 2.0**-52), size)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        rises = generator.integers(0, 2, block.size // run + 1, dtype=np.bool_).repeat(run)[: block.size]
        factors = rises * (2 * size) + (1 - size)
        # An exact 1 is often the end of a domain, and is seldom the result of rounding.
        np.multiply(block, factors, out=block, where=np.abs(block) != 1)
    return wide
