"""Pairs the tensors of two records, and measures each pair."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opscope.client.comparison.distance import Distance, distance
from opscope.client.comparison.roles import results_of
from opscope.hooks.ops.op import COMPILED
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry
from opscope.hooks.tensors.formats import FLOAT32_EPS, eps_of, is_mask

VISIBLE = 0.1
"""An error above this is not called agreement, even if rounding explains it."""
_CANDIDATES = 8
_REMEMBERED = 4096


class Operand(NamedTuple):
    """A tensor that both records took or made."""

    position: int
    a: TensorEntry
    b: TensorEntry
    distance: Distance

    @property
    def rounding(self) -> float:
        """The error that storing the same tensor on both sides, and summarising it, may give."""
        summarising = 4 * FLOAT32_EPS if self.distance.estimated else 0.0
        return max(eps_of(self.a.dtype), eps_of(self.b.dtype)) + summarising

    @property
    def masked(self) -> bool:
        """Whether it has values so low that a norm does not show the error of the others."""
        return bool(is_mask(self.a.min or 0))


class Operands:
    """Remembers the distances between values, since most tensors appear in several records."""

    def __init__(self) -> None:
        self._known: dict[object, Distance | None] = {}

    def nearest(
        self, own: Sequence[TensorEntry | None], others: Sequence[TensorEntry | None]
    ) -> list[Operand]:
        """Pairs by position, unless that is far off and another tensor of the shape is much nearer."""
        operands = []
        for position, entry in enumerate(own):
            best = None
            for other in [*others[position : position + 1], *others[:_CANDIDATES]]:
                if best and best.distance.error < VISIBLE:
                    break
                if entry and other and entry.shape == other.shape:
                    operand = self._measured(position, entry, other)
                    if not best or (operand and operand.distance.error < best.distance.error / 4):
                        best = operand
            operands += [best] if best else []
        return operands

    def results(self, a: Record, b: Record, swapped: bool) -> list[Operand]:
        """`swapped` says that the forward calls took the same two tensors in opposite orders."""
        own, others = results_of(a), results_of(b)
        if a.framework != b.framework:
            # Frameworks differ in the order of an op's inputs, and in its extra outputs. Each of B's
            # gradients goes to the nearest of A's that claims it.
            if a.phase != FORWARD:
                furthest_first = sorted(self.nearest(own, others), key=lambda each: -each.distance.error)
                return list({id(operand.b): operand for operand in furthest_first}.values())
            return self._in_order(own[:1], others)
        if a.phase == FORWARD:
            return self._in_order(own, others) + self._side_effects(a, b)
        others = others[::-1] if swapped else others
        # A repeated input's share may be held by its first position.
        can_tell = len(own) == len(others) and not (a.repeats or b.repeats or a.error or b.error)
        can_tell &= a.kind != COMPILED
        return self._in_order(own, others) + (list(_one_sided(own, others)) if can_tell else [])

    def _in_order(
        self, own: Sequence[TensorEntry | None], others: Sequence[TensorEntry | None]
    ) -> list[Operand]:
        pairs = enumerate(zip(own, others, strict=False))
        return list(filter(None, (self._measured(n, x, y) for n, (x, y) in pairs if x and y)))

    def _side_effects(self, a: Record, b: Record) -> list[Operand]:
        """The inputs that both calls wrote to and did not return, such as running statistics."""
        if not a.changed or a.changed.keys() != b.changed.keys():
            return []
        returned = {(entry.shape, entry.norm) for entry in a.outputs}
        unreturned = (n for n, entry in a.changed.items() if (entry.shape, entry.norm) not in returned)
        return list(filter(None, (self._measured(n, a.changed[n], b.changed[n]) for n in unreturned)))

    def _measured(self, position: int, a: TensorEntry, b: TensorEntry) -> Operand | None:
        if a.content_id and b.content_id:
            key = a.content_id, a.shape, a.strides, b.content_id, b.shape, b.strides
            if key not in self._known:
                if len(self._known) >= _REMEMBERED:
                    self._known.clear()
                self._known[key] = distance(a, b)
            apart = self._known[key]
        else:
            apart = distance(a, b)
        return apart and Operand(position, a, b, apart)


def _one_sided(own: Sequence[TensorEntry | None], others: Sequence[TensorEntry | None]) -> Iterator[Operand]:
    """The gradients that only one side has. The other's counts as zero."""
    for position, (a, b) in enumerate(zip(own, others, strict=True)):
        if not (a and b) and (entry := a or b) and (entry.norm or entry.nan_count or entry.inf_count):
            apart = Distance(1.0, 0.0 if a else math.inf, mismatch=f"is missing in {'B' if a else 'A'}")
            yield Operand(position, entry, entry, apart)
