"""Pairs each record of one trace with its partner in another, in time linear in their length.

Calls that agree in step, module, op and shapes form a group, and a group's calls pair off in order. So extra
ops and reordered modules disturb nothing outside their own group. Where a group is longer on one side, the
calls that look most alike pair off. A backward record follows its forward record.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from opscope.client.comparison.side import Side, results_of
from opscope.hooks.ops.record import FORWARD, Record

Key = Callable[[Side, Record], Hashable]

_ROWS = 128
_REACH = 2048
"""The longest run of extra calls within one group that is certain to be skipped."""


def align(a: Side, b: Side) -> dict[int, Record]:
    """The partner in `b` for the id of each record of `a` that has one."""
    by_forward = all(any(record.phase == FORWARD for record in side.records) for side in (a, b))
    calls_a, calls_b = ([r for r in side.records if (r.phase == FORWARD) == by_forward] for side in (a, b))
    partners: dict[int, Record] = {}
    for key in (_call_and_shapes, _call):
        taken = {record.id for record in partners.values()}
        groups = _grouped(b, [record for record in calls_b if record.id not in taken], key)
        for name, own in _grouped(a, [r for r in calls_a if r.id not in partners], key).items():
            if others := groups.get(name):
                for i, j in _pair_off(a, own, b, others):
                    # The second round is for a changed shape, not for calls that the first one kept apart.
                    if key is _call_and_shapes or _shapes(own[i]) != _shapes(others[j]):
                        partners[own[i].id] = others[j]
    if by_forward:
        for forward_id, partner in list(partners.items()):
            pairs = zip(a.backwards[forward_id], b.backwards[partner.id], strict=False)
            partners.update((own.id, other) for own, other in pairs)
    return partners


def stand_ins(a: Side, b: Side, partners: dict[int, Record]) -> dict[int, Record]:
    """Pairs the unmatched ops that end a module's call, whose results should agree whatever made them."""
    taken = {record.id for record in partners.values()}
    groups = _grouped(b, [record for record in b.module_ends() if record.id not in taken], _module_and_shapes)
    own_groups = _grouped(a, [r for r in a.module_ends() if r.id not in partners], _module_and_shapes)
    found = {}
    for name, records in own_groups.items():
        for own, other in (
            zip(records, groups[name], strict=True) if len(records) == len(groups[name]) else ()
        ):
            found[own.id] = other
            if own.framework != other.framework:
                # The first op of each side's run gives the gradient of the module's input.
                firsts = _run_start(a, own, partners), _run_start(b, other, taken)
                for back, other_back in zip(
                    a.backwards[firsts[0].id], b.backwards[firsts[1].id], strict=False
                ):
                    if any(back.grad_inputs[:1]) and _shapes(back)[:1] == _shapes(other_back)[:1]:
                        found[back.id] = other_back
    return found


def _run_start(side: Side, record: Record, matched: Container[int]) -> Record:
    """The first of the unmatched ops in `record`'s module that lead up to it through their first inputs."""
    while makers := side.producers(record.inputs[0]) if record.inputs else ():
        if makers[0].id in matched or makers[0].module != record.module or makers[0].id >= record.id:
            break
        record = makers[0]
    return record


def loose_ends(a: Side, b: Side, partners: Mapping[int, Record]) -> tuple[Record, Record] | None:
    """The last records of two forward passes, if one side goes on to change the other's last result.

    Elsewhere, an extra op's effect shows in the records that use its result.
    """
    for side, other, matched in ((a, b, partners), (b, a, {record.id for record in partners.values()})):
        if not partners or any(record.phase != FORWARD for record in side.records):
            return None
        last, others_last = side.records[-1], other.records[-1]
        if last.id not in matched and _shapes(last) == _shapes(others_last):
            shared = next(record for record in reversed(side.records) if record.id in matched)
            if _call(side, shared) == _call(other, others_last) and _descends(side, last, shared):
                return a.records[-1], b.records[-1]
    return None


def _descends(side: Side, record: Record, ancestor: Record) -> bool:
    reached = {ancestor.id}
    for later in side.records:
        if any(maker in reached for entry in later.inputs for maker in entry.producer_ids):
            reached.add(later.id)
    return record.id in reached


def _call(side: Side, record: Record) -> Hashable:
    return record.step, record.recomputed, side.module(record), side.op(record)


def _shapes(record: Record) -> tuple[tuple[int, ...] | None, ...]:
    return tuple(entry.shape if entry else None for entry in results_of(record))


def _call_and_shapes(side: Side, record: Record) -> Hashable:
    return _call(side, record), _shapes(record)


def _module_and_shapes(side: Side, record: Record) -> Hashable:
    return record.step, side.module(record), _shapes(record)


def _grouped(side: Side, records: Sequence[Record], key: Key) -> dict[Hashable, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(side, record)].append(record)
    return groups


def _pair_off(a: Side, own: list[Record], b: Side, others: list[Record]) -> Iterator[tuple[int, int]]:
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


def _features(side: Side, records: list[Record]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each call, hashes of what surrounds it, and the logarithms of its input's and its result's norm."""
    looks, sizes = [], []
    for record in records:
        makers = [_call(side, maker) for entry in record.inputs[:4] for maker in side.producers(entry)]
        features = (
            record.line,
            repr(record.arguments),
            tuple(entry.shape for entry in record.inputs[:4]),
            tuple(makers),
            *(neighbour and _call(side, neighbour) for neighbour in side.neighbours(record)),
        )
        looks.append([hash(feature) for feature in features])
        ends = (record.inputs or record.grad_outputs, results_of(record))
        sizes.append([next((entry.norm or 0 for entry in entries if entry), 0) for entries in ends])
    return np.array(looks, np.int64), np.log(np.clip(np.nan_to_num(sizes), 1e-300, None))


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
