"""Compares two traces of one process each, op by op."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from opscope.client.comparison.alignment import align, stand_ins
from opscope.client.comparison.divergence import Pair, excuse_overwritten, judged_pairs
from opscope.client.comparison.findings import findings
from opscope.client.comparison.result import Compared, Difference, Judged, Lone
from opscope.client.comparison.side import Side
from opscope.hooks.auditing.results import Verdict
from opscope.hooks.ops.record import FORWARD, Record


def compare_ops(a: Side, b: Side, compared: Compared, on_progress: Callable[[int, int], None]) -> None:
    """`compared` has what was found so far even if this is interrupted."""
    partners = align(a, b)
    replaced = stand_ins(a, b, partners)
    # Within one framework, an op that another has replaced is worth listing even if their results agree.
    alike = partners | {own: other for own, other in replaced.items() if a.framework(own) != other.framework}
    partners |= replaced
    pairs = []
    try:
        for pair in judged_pairs(a, b, partners):
            pairs.append(pair)
            on_progress(len(pairs), len(partners))
        excuse_overwritten(pairs)
    finally:
        compared.findings = findings(a, b, pairs)
        compared.records = [_judged(pair) for pair in pairs]
        compared.differs_in_shape = any(
            pair.status == "begins" and pair.result and pair.result.a.shape != pair.result.b.shape
            for pair in pairs
        )
    for pair in pairs:
        if pair.result and pair.a.phase == FORWARD and not pair.a.step and pair.status != "amplifies":
            compared.add_error(pair.a.module, pair.result.distance.error, pair.handed.inherited.error)
    compared.unmatched = [
        *_unmatched(a, set(alike), [pair.a for pair in pairs]),
        *_unmatched(b, {record.id for record in alike.values()}, [pair.b for pair in pairs]),
    ]


def _judged(pair: Pair) -> Judged:
    difference = Difference(pair.a.name, pair.b.name, pair.a.step, pair.a.module, pair.status)
    if pair.result is not None:
        apart = pair.result.distance
        figures = apart.error, apart.cosine, apart.max_abs, apart.max_rel, apart.estimated
        difference = Difference(*difference[:5], *figures)
    return Judged(Verdict.at(pair.a, difference.error), difference, pair.remark)


def _unmatched(side: Side, matched: set[int], paired: list[Record]) -> Iterator[Lone]:
    orders = {record.id: order for order, record in enumerate(paired, 1)}
    order = 0
    for record in side.records:
        order = orders.get(record.id, order)
        if record.id not in matched:
            yield Lone(order, side.label, Verdict.at(record))
