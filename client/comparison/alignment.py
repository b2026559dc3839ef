"""Pairs each record of one trace with its partner in another, in time linear in their length.

Calls that agree in step, module, op and shapes form a group, and a group's calls pair off in order. So extra
ops and reordered modules disturb nothing outside their own group. Where a group is longer on one side, the
calls that look most alike pair off. A backward record follows its forward record.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from opscope.client.comparison.index import NOWHERE
from opscope.client.comparison.roles import results_of
from opscope.client.comparison.side import BACKWARDS, FORWARDS, Side

Key = Callable[[Side, int], Hashable]

_ROWS = 128
_REACH = 2048
"""The longest run of extra calls within one group that is certain to be skipped."""


def align(a: Side, b: Side) -> array[int]:
    """For each position in `a`, that of its partner in `b`, or NOWHERE."""
    phase = FORWARDS if FORWARDS in a.phases and FORWARDS in b.phases else BACKWARDS
    partners = array("i", [NOWHERE]) * len(a)
    for key in (_call_and_shapes, Side.call):
        groups = _grouped(b, _free(b.positions(phase), inverse(partners, len(b))), key)
        for name, own in _grouped(a, _free(a.positions(phase), partners), key).items():
            if others := groups.get(name):
                for i, j in _pair_off(a, own, b, others):
                    # The second round is for a changed shape, not for calls that the first one kept apart.
                    if key is _call_and_shapes or a.index.shapes[own[i]] != b.index.shapes[others[j]]:
                        partners[own[i]] = others[j]
    for position in a.positions(FORWARDS):
        if partners[position] != NOWHERE:
            for own_back, other in zip(a.backwards(position), b.backwards(partners[position]), strict=False):
                partners[own_back] = other
    return partners


def inverse(partners: array[int], length: int) -> array[int]:
    reverse = array("i", [NOWHERE]) * length
    for own, other in enumerate(partners):
        if other != NOWHERE:
            reverse[other] = own
    return reverse


def stand_ins(a: Side, b: Side, partners: array[int], reverse: array[int]) -> dict[int, int]:
    """Pairs the unmatched ops that end a module's call, whose results should agree whatever made them."""
    groups = _grouped(b, _free(_module_ends(b), reverse), _module_and_shapes)
    found = {}
    for name, ends in _grouped(a, _free(_module_ends(a), partners), _module_and_shapes).items():
        for own, other in zip(ends, groups[name], strict=True) if len(ends) == len(groups[name]) else ():
            found[own] = other
            if a[own].framework != b[other].framework:
                # The first op of each side's run gives the gradient of the module's input.
                firsts = a.backwards(_run_start(a, own, partners)), b.backwards(_run_start(b, other, reverse))
                for back, other_back in zip(*firsts, strict=False):
                    shares = [
                        [x and x.shape for x in each.grad_inputs[:1]] for each in (a[back], b[other_back])
                    ]
                    if any(a[back].grad_inputs[:1]) and shares[0] == shares[1]:
                        found[back] = other_back
    return found


def loose_ends(a: Side, b: Side, partners: array[int]) -> tuple[int, int] | None:
    """The last records of two forward passes, if one side goes on to change the other's last result.

    Elsewhere, an extra op's effect shows in the records that use its result.
    """
    if BACKWARDS in a.phases or BACKWARDS in b.phases:
        return None
    for side, other, matched in ((a, b, partners), (b, a, inverse(partners, len(b)))):
        last, others_last = (each.phases.rfind(FORWARDS) for each in (side, other))
        if matched[last] == NOWHERE and side.index.shapes[last] == other.index.shapes[others_last]:
            shared = next((n for n in reversed(range(last)) if matched[n] != NOWHERE), NOWHERE)
            is_shared_last = shared != NOWHERE and (
                matched[shared] == others_last or side.call(shared) == other.call(others_last)
            )
            if is_shared_last and _descends(side, last, shared):
                return (last, others_last) if side is a else (others_last, last)
    return None


def _free(positions: Iterable[int], partners: array[int]) -> Iterator[int]:
    return (position for position in positions if partners[position] == NOWHERE)


def _module_ends(side: Side) -> Iterator[int]:
    return (end for end in side.index.module_ends if side.phases[end : end + 1] == FORWARDS)


def _run_start(side: Side, position: int, partners: array[int]) -> int:
    """The first of the unmatched ops in a record's module that lead up to it through their first inputs."""
    while makers := side.makers(side[position].inputs[0]) if side[position].inputs else ():
        is_own = side.module(makers[0]) == side.module(position) and makers[0] < position
        if partners[makers[0]] != NOWHERE or not is_own:
            break
        position = makers[0]
    return position


def _descends(side: Side, position: int, ancestor: int) -> bool:
    reached = {ancestor}
    for later in range(ancestor + 1, position + 1):
        if any(maker in reached for entry in side[later].inputs for maker in side.makers(entry)):
            reached.add(later)
    return position in reached


def _call_and_shapes(side: Side, position: int) -> Hashable:
    return side.call(position), side.index.shapes[position]


def _module_and_shapes(side: Side, position: int) -> Hashable:
    return side.index.steps[position], side.module(position), side.index.shapes[position]


def _grouped(side: Side, positions: Iterable[int], key: Key) -> dict[int, list[int]]:
    """By the hash of the key, which takes less memory."""
    groups = defaultdict(list)
    for position in positions:
        groups[hash(key(side, position))].append(position)
    return groups


def _pair_off(a: Side, own: list[int], b: Side, others: list[int]) -> Iterator[tuple[int, int]]:
    if len(own) > len(others):
        yield from ((i, j) for j, i in _pair_off(b, others, a, own))
        return
    if len(others) == 1:
        yield 0, 0
        return
    (looks, sizes), (other_looks, other_sizes) = _features(a, own), _features(b, others)
    start = 0
    for first in range(0, len(own), _ROWS):
        # Twice as many rows are aligned as are kept, so that the cut between blocks falls in a settled part.
        rows = slice(first, first + 2 * _ROWS)
        surplus = max(0, (len(others) - start) - (len(own) - first))
        columns = slice(start, start + 2 * _ROWS + min(surplus, _REACH))
        likeness = _likeness(looks[rows], sizes[rows], other_looks[columns], other_sizes[columns])
        kept = [(first + i, start + j) for i, j in _best_pairs(likeness) if i < _ROWS]
        yield from kept
        start = kept[-1][1] + 1 if kept else start


def _likeness(
    looks: NDArray[np.int64],
    sizes: NDArray[np.float64],
    other_looks: NDArray[np.int64],
    other_sizes: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Of each call to each other one. It goes feature by feature, since NumPy is slow along a short axis."""
    alike = np.full((len(looks), len(other_looks)), 2, np.int8)
    for own, others in zip(looks.T, other_looks.T.copy(), strict=True):
        alike += own[:, None] == others
    gaps = np.ones(alike.shape)
    for own, others in zip(sizes.T, other_sizes.T.copy(), strict=True):
        gap = own[:, None] - others
        gaps *= np.clip(np.abs(gap, out=gap), 1e-6, 1, out=gap)
    likeness: NDArray[np.float64] = alike - np.log10(gaps) / 3  # Each matching digit counts, up to six.
    return likeness


def _features(side: Side, positions: list[int]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each call, hashes of what surrounds it, and the logarithms of its input's and its result's norm."""
    looks, sizes = np.empty((len(positions), 6), np.int64), np.empty((len(positions), 2))
    for row, position in enumerate(positions):
        record = side[position]
        features = (
            record.line,
            repr(record.arguments),
            tuple(entry.shape for entry in record.inputs[:4]),
            tuple(side.call(maker) for entry in record.inputs[:4] for maker in side.makers(entry)),
            *(0 <= each < len(side) and side.call(each) for each in (position - 1, position + 1)),
        )
        looks[row] = [hash(feature) for feature in features]
        ends = (record.inputs or record.grad_outputs, results_of(record))
        sizes[row] = [next((entry.norm or 0 for entry in entries if entry), 0) for entries in ends]
    return looks, np.log(np.clip(np.nan_to_num(sizes), 1e-300, None))


def _best_pairs(likeness: NDArray[np.float64]) -> list[tuple[int, int]]:
    """The pairs, rising in both row and column, with the greatest total. Of equal choices, the earliest."""
    rows, columns = likeness.shape
    total = np.zeros((rows + 1, columns + 1))
    for i in range(rows):
        np.maximum.accumulate(np.maximum(total[i, 1:], total[i, :-1] + likeness[i]), out=total[i + 1, 1:])
    pairs = []
    for i in reversed(range(rows)):
        columns = int(np.searchsorted(total[i + 1], total[i + 1, columns]))
        if total[i + 1, columns] > total[i, columns]:
            columns -= 1
            pairs.append((i, columns))
    return pairs[::-1]
