"""Pairs a compiled region of one trace with the eager ops that it stands for in the other.

Those ops are fused into one record that has the region's inputs and outputs, in the region's order, and their
backward records into another. The two can then be compared as any pair is.
"""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from opscope.client.comparison import allowance
from opscope.client.comparison.index import NOWHERE
from opscope.client.comparison.operands import VISIBLE
from opscope.client.comparison.roles import traits
from opscope.client.comparison.side import FORWARDS, Side
from opscope.hooks.ops.record import Record, TensorEntry
from opscope.hooks.ops.traits import Part
from opscope.hooks.tensors.formats import eps_of, lowered_eps

_LOOK_AHEAD = 256
"""Once every output has a likely partner, so many more records are tried for a better one."""


def pair_regions(compiled: Side, eager: Side, partners: array[int], reverse: array[int]) -> None:
    """`partners` has the position in `eager` for each one in `compiled`, and `reverse` the opposite."""
    regions, start = set(compiled.index.regions), 0
    for position in compiled.positions(FORWARDS) if regions else ():
        if position in regions and partners[position] == NOWHERE:
            region = compiled[position]
            span = _span(eager, start, reverse, region.step, compiled.module(position))
            ends = _ends(eager, span, region)
            if any(ends):
                last = max(end[0] for end in ends if end)
                ops = [*_span(eager, start, reverse, region.step, compiled.module(position), last)]
                for own, other in _fuse(compiled, position, eager, ops, [end and end[1] for end in ends]):
                    partners[own], reverse[other] = other, own
        start = max(start, partners[position] + 1)


def _span(
    side: Side, start: int, partners: array[int], step: int, module: str, last: float = math.inf
) -> Iterator[int]:
    """The unmatched forward records from `start` on, for as long as the run stays in `module`."""
    has_begun = False
    for position in range(start, int(min(len(side), last + 1))):
        is_inside = f"{side.module(position)}.".startswith(f"{module}.".lstrip("."))
        is_free = side.phases[position] in FORWARDS and partners[position] == NOWHERE
        if side.index.steps[position] > step or (has_begun and not is_inside):
            return
        if is_inside and is_free and side.index.steps[position] == step:
            has_begun = True
            yield position


def _ends(side: Side, span: Iterable[int], region: Record) -> list[tuple[int, TensorEntry] | None]:
    """For each output of the region, the eager result that is most like it, or else the last of its shape."""
    ends: list[tuple[int, TensorEntry] | None] = [None] * len(region.outputs)
    gaps, since = [math.inf] * len(ends), 0
    for position in span:
        since += 1
        for entry in side[position].outputs:
            for n, output in enumerate(region.outputs):
                gap = min(_gap(entry, output), 0.7) if entry.shape == output.shape else math.nan
                if gap < gaps[n] or (gap == gaps[n] and (gap > VISIBLE or traits(side[position]).moves)):
                    ends[n], gaps[n], since = (position, entry), gap, 0
        if since > _LOOK_AHEAD and all(gap < VISIBLE or gap == math.inf for gap in gaps) and any(ends):
            break
    return ends


def _fuse(
    compiled: Side, position: int, eager: Side, ops: list[int], outputs: list[TensorEntry | None]
) -> Iterator[tuple[int, int]]:
    region, records, inside = compiled[position], [eager[each] for each in ops], set(ops)
    uses = [
        (at, n, entry)
        for at, record in zip(ops, records, strict=True)
        for n, entry in enumerate(record.inputs)
        if inside.isdisjoint(eager.makers(entry))
    ]
    taken = _by_shape(entry for _, _, entry in uses)
    inputs = [_nearest(entry, taken[entry.shape]) or _unknown(entry) for entry in region.inputs]
    fused = replace(
        region,
        id=records[-1].id,
        module=_own_path(eager, ops, compiled.module(position)),
        inputs=inputs,
        outputs=[own or _unknown(other) for own, other in zip(outputs, region.outputs, strict=True)],
        changed={},
    )
    eps = max(_epsilon(record) for record in (*records, region))
    has_kinks = any(traits(record).jump is Part.SLOPE for record in records)
    backwards = {at: eager.backwards(at)[:1] for at in ops}
    for own in compiled.backwards(position)[:1] if any(backwards.values()) else ():
        back, positions = compiled[own], [each for found in backwards.values() for each in found]
        shares = [(entry, eager[each].grad_inputs[n]) for at, n, entry in uses for each in backwards[at]]
        incoming = _by_shape(
            entry
            for each in positions
            for entry in eager[each].grad_outputs
            if entry and not (entry.producer_ids and set(eager.makers(entry)) <= set(positions))
        )
        fused_back = replace(
            back,
            id=eager[max(positions)].id,
            module=fused.module,
            forward_id=fused.id,
            grad_outputs=[entry and _nearest(entry, incoming[entry.shape]) for entry in back.grad_outputs],
            grad_inputs=_gradients(inputs, back.grad_inputs, shares),
        )
        noise = allowance.region(eps, len(ops))
        yield (
            own,
            eager.fuse(
                positions, fused_back, max(noise, allowance.backward(noise / 10, has_kinks=has_kinks))
            ),
        )
    yield position, eager.fuse(ops, fused, allowance.region(eps, len(ops)))


def _gradients(
    inputs: Sequence[TensorEntry],
    wanted: Sequence[TensorEntry | None],
    shares: list[tuple[TensorEntry, TensorEntry | None]],
) -> list[TensorEntry | None]:
    """None for an input that several ops use. The sum of their shares is compared where it is used."""
    by_input: dict[Hashable, list[TensorEntry]] = defaultdict(list)
    for entry, share in shares:
        by_input[_look(entry)] += [share] if share else []
    twins = Counter(_look(entry) for entry, gradient in zip(inputs, wanted, strict=False) if gradient)
    return [
        _nearest(gradient, own)
        if gradient and len(own := by_input[_look(entry)]) == twins[_look(entry)]
        else None
        for entry, gradient in zip(inputs, wanted, strict=False)
    ]


def _own_path(side: Side, ops: list[int], name: str) -> str:
    """This side's path for the module that holds the ops, and has the common `name`."""
    depth = len(side.module(ops[0]).split(".")) - len(name.split(".")) if name else None
    parts = side[ops[0]].module.split(".")
    return "" if depth is None else ".".join(parts[: len(parts) - depth])


def _epsilon(record: Record) -> float:
    own = (eps_of(entry.dtype) for entry in (*record.inputs, *record.outputs))
    return max([lowered_eps(record.precision, traits(record).engine), *own])


def _by_shape(entries: Iterable[TensorEntry]) -> dict[tuple[int, ...], list[TensorEntry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.shape].append(entry)
    return groups


def _nearest(entry: TensorEntry, candidates: Sequence[TensorEntry]) -> TensorEntry | None:
    return min(candidates, key=lambda each: _gap(each, entry), default=None)


def _gap(a: TensorEntry, b: TensorEntry) -> float:
    if a.summary is None or b.summary is None:
        return 1.0
    apart = max(math.dist(a.summary.sketch, b.summary.sketch), abs(a.summary.norm - b.summary.norm))
    return apart / (max(a.summary.norm, b.summary.norm) or 1)


def _look(entry: TensorEntry) -> Hashable:
    """The same for two uses of a tensor, and for two tensors with equal values, as fresh biases are."""
    return entry.shape, entry.packed_summary


def _unknown(like: TensorEntry) -> TensorEntry:
    return TensorEntry(like.shape, like.strides, like.dtype, like.device)
