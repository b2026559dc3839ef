"""Which samples are run, and the cases that are made from those that passed."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from opscope.hooks.auditing.trials.layouts import LAYOUTS, laid_out, permuted, sliced, transposed
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.traits import RANDOM, traits_of
from opscope.hooks.tensors.guards import GUARD, contiguous_strides
from opscope.worker.sweep.case import Case, Form
from opscope.worker.sweep.sizes import Measure, reshaped, size_cases
from opscope.worker.sweep.values import VALUES, Random, with_large_integers, with_values

_MOST_SAMPLES = 48
_VARIED_SAMPLES = 3
_LEAST_ELEMENTS = 4
_IMAGES = ((2, 3, 4, 5), (2, 3, 4, 4))
"""The second is for ops that need square matrices."""
_MANY_DRAWS = (129, 257)
_MANY_AXES = (2, 3, 2, 3, 2, 3)


def chosen_samples(samples: Sequence[OpCall], random: Random) -> list[OpCall]:
    """All, or those that between them have the most of the arguments and shapes. The smallest come first."""
    shuffled = [samples[number] for number in random.permutation(len(samples))]
    return sorted(_most_varied(shuffled, _MOST_SAMPLES), key=_size)


def variations(samples: Sequence[OpCall], measure: Measure, random: Random) -> Iterator[Case]:
    """`samples` have passed."""
    draws = bool(samples) and traits_of(samples[0].op).skip == RANDOM
    if draws and (many := next(filter(None, map(_with_many_draws, samples)), None)):
        yield Case(many, "many draws")
    usable = [call for call in samples if call.inputs and all(array.size for array in call.inputs)]
    usable = [call for call in usable if call.inputs[0].size >= _LEAST_ELEMENTS] or usable
    usable.sort(key=lambda call: -sum(length > 1 for array in call.inputs for length in array.shape))
    if not (bases := _most_varied(usable, _VARIED_SAMPLES)):
        return
    odd = None
    for case in size_cases(bases, measure, random):
        yield case
        if case.call.inputs[0].size % 2 and (odd is None or _size(case.call) < _size(odd)):
            odd = case.call
    if (tall := reshaped(bases[0], _MANY_AXES, random)) and (tall := laid_out(tall, [0], permuted)):
        yield Case(tall, "6 axes")
    for shape in _IMAGES:
        if all(call.inputs[0].ndim != len(shape) for call in bases):
            image = reshaped(bases[0], shape, random)
            if image and measure(image) is not None:
                bases.append(image)
    yield from _layout_cases(bases)
    if not draws:  # Their inputs are a law's parameters.
        yield from _value_cases(bases, random)
    # A kernel that writes whole vectors overruns only a result that does not fill its last one.
    yield from _form_cases([*bases, odd] if odd else bases)


def _with_many_draws(call: OpCall) -> OpCall | None:
    """For a random factory, whose size is an argument."""
    args, kwargs = call.template
    sizes = [each for each in (*args, kwargs.get("size")) if isinstance(each, tuple | list)]
    if call.inputs or not sizes:
        return None
    larger = tuple(_MANY_DRAWS if each is sizes[0] else each for each in args)
    return replace(call, template=(larger, kwargs | {"size": _MANY_DRAWS} if "size" in kwargs else kwargs))


def _layout_cases(bases: Sequence[OpCall]) -> Iterator[Case]:
    for turn, (name, (layout, offset)) in enumerate(LAYOUTS.items()):
        for base, positions in _operands(bases, turn):
            if call := laid_out(base, positions, layout, offset):
                yield Case(call, name, layout=layout)


def _value_cases(bases: Sequence[OpCall], random: Random) -> Iterator[Case]:
    for turn, (name, values) in enumerate(VALUES.items()):
        for base, positions in _operands(bases[:_VARIED_SAMPLES], turn):
            if call := with_values(base, positions, values, random):
                yield Case(call, name, backward=values.backward)
    for base in bases:
        if call := with_large_integers(base, random):
            yield Case(call, "large integers")


def _form_cases(bases: Sequence[OpCall]) -> Iterator[Case]:
    """Guard bytes lie on both sides of each result, and in its gaps."""
    for number, base in enumerate(bases):
        strided = (", transposed", transposed) if number % 2 else (", sliced", sliced)
        for name, layout in (("", contiguous_strides), strided):
            if call := laid_out(base, [0], layout, GUARD):
                yield Case(call, f"in place{name}", Form.IN_PLACE, backward=False)
            yield Case(base, f"out={name}", Form.OUT, layout, backward=False)


def _operands(bases: Sequence[OpCall], turn: int) -> Iterator[tuple[OpCall, range]]:
    """Each base with the inputs to change: all, the first or the others. Kernels assume that they agree."""
    rounds = max(len(bases), 3 if len(bases[0].inputs) > 1 else 1)
    for number, base in enumerate(itertools.islice(itertools.cycle(bases), rounds), turn):
        count = len(base.inputs)
        yield base, (range(count), range(1), range(min(1, count - 1), count))[number % 3]


def _most_varied(calls: Sequence[OpCall], most: int) -> list[OpCall]:
    """Takes the call with the most features that none before it had, again and again."""
    if len(calls) <= most:
        return list(calls)
    unseen = [_features(call) for call in calls]
    left, chosen = list(range(len(calls))), []
    for _ in range(most):
        best = max(left, key=lambda number: len(unseen[number]))
        left.remove(best)
        chosen.append(calls[best])
        if seen := unseen[best]:
            unseen = [features - seen for features in unseen]
    return chosen


def _features(call: OpCall) -> set[Hashable]:
    args, kwargs = call.template
    arguments = [(key, repr(value)) for key, value in (*enumerate(args), *kwargs.items())]
    shapes = [(position, array.ndim, min(array.size, 2)) for position, array in enumerate(call.inputs)]
    return {call.function, *arguments, *shapes}


def _size(call: OpCall) -> int:
    return sum(array.size for array in call.inputs)
