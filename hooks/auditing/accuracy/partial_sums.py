"""The scale of a sum of products: the size of its partial sums, whose rounding is its error.

The standard bound takes each partial sum as Σ|terms|, which none can exceed. Terms of random sign reach only
√Σ terms², which is about √n times less. Both come from replaying the op on the magnitudes of its operands, or
on their squares. Where between them the real partial sums lie is found by replaying it with random signs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opscope.hooks.auditing.accuracy.allowance import Scale
from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import finite_sizes, widened
from opscope.hooks.auditing.accuracy.signs import random_signs
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import limits_of

_FEWEST_DRAWS = 16
"""A result with fewer elements is replayed with several sets of signs."""
_AVERAGE_HOLDS = 1024
_COEFFICIENTS = ("alpha", "beta")


def partial_sums(
    call: OpCall, traits: Traits, replay: Callable[[OpCall], Results], pairs: Collection[Pair]
) -> Iterator[dict[Pair, Scale]]:
    """Estimates that never fall. The caller may take pairs out of `pairs` between them."""
    args, kwargs = call.template
    unsigned = {
        name: abs(kwargs[name]) for name in _COEFFICIENTS if isinstance(kwargs.get(name), int | float)
    }
    call = replace(call, template=(args, {**kwargs, **unsigned}))

    def sizes(change: Callable[[Array], Array]) -> dict[Pair, Array]:
        results = replay(_with_operands(call, traits, change))
        return {pair: _sizes(pair, results) for pair in pairs}

    roots = {pair: np.sqrt(squares) for pair, squares in sizes(lambda array: np.abs(array) ** 2).items()}
    # With a sign for each term the growth is 1 on average, which many elements show without any replay.
    if all(np.count_nonzero(roots[pair]) >= _AVERAGE_HOLDS for pair in pairs):
        yield {pair: _scale(pair, roots[pair], roots[pair]) for pair in pairs}
    ceilings = sizes(np.abs)
    growths = dict.fromkeys(pairs, 0.0)
    longest = max(array.size for array in (*call.inputs, *(call.grad_outputs or ())) if array is not None)
    generator, block_length = np.random.default_rng(0), 1
    while block_length == 1 or block_length < longest:
        flip = partial(_flipped, block_length=block_length, generator=generator)
        draws = math.ceil(_FEWEST_DRAWS / min(int(np.count_nonzero(roots[pair])) or 1 for pair in pairs))
        flipped = [sizes(flip) for _ in range(draws)]
        for pair in pairs:
            summed = roots[pair] > 0
            ratios = [each[pair][summed] / roots[pair][summed] for each in flipped]
            growths[pair] = max(growths[pair], np.sqrt(np.mean(np.square(ratios))) if summed.any() else 0)
        yield {pair: _scale(pair, growths[pair] * roots[pair], ceilings[pair]) for pair in pairs}
        block_length *= 2


def _scale(pair: Pair, estimate: Array, ceiling: Array) -> Scale:
    total = finite_sizes(pair.rows(pair.expected))  # It is the last partial sum.
    return Scale(np.maximum(np.minimum(estimate, ceiling), total))


def _with_operands(call: OpCall, traits: Traits, change: Callable[[Array], Array]) -> OpCall:
    def changed(array: Array) -> Array:
        wide = widened(array)
        if limits_of(array.dtype):
            flat = wide.ravel(order="K")
            flat[...] = change(flat)
        return wide

    if traits.moves or traits.ties:  # Their inputs decide where the gradients go, and are no factors.
        return replace(replace(call, inputs=[]).mapped(changed), inputs=[widened(a) for a in call.inputs])
    return call.mapped(changed)


def _flipped(flat: Array, block_length: int, generator: np.random.Generator) -> Array:
    flipped: Array = flat * random_signs(flat.size, block_length, generator)
    return flipped


def _sizes(pair: Pair, results: Results) -> Array:
    counterpart = pair.counterpart(results)
    values = np.zeros(pair.got.shape) if counterpart is None else counterpart
    return finite_sizes(pair.rows(values))
