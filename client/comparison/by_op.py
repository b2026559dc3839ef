"""Compares two traces of one process each, op by op. Only the records that are at fault are kept."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Callable, Iterator

from opscope.client.comparison.alignment import align, inverse, stand_ins
from opscope.client.comparison.divergence import Pair, judged_pairs
from opscope.client.comparison.findings import Findings
from opscope.client.comparison.index import NOWHERE
from opscope.client.comparison.regions import pair_regions
from opscope.client.comparison.result import Compared, Difference, Judged, Lone
from opscope.client.comparison.roles import traits
from opscope.client.comparison.side import Side
from opscope.hooks.auditing.gaps import UNUSED_RANDOM
from opscope.hooks.auditing.results import Verdict
from opscope.hooks.ops.record import FORWARD, Record


def compare_ops(a: Side, b: Side, compared: Compared, on_progress: Callable[[int, int], None]) -> None:
    """`compared` has what was found so far even if this is interrupted."""
    partners, listed = _partners(a, b)
    total = len(partners) - partners.count(NOWHERE)
    findings = Findings(a, b)
    drawn: dict[int, Pair] = {}
    try:
        for pair in judged_pairs(a, b, partners):
            if pair.status == "begins" and pair.a.changed and traits(pair.a).random:
                drawn[len(compared.records)] = pair
            if pair.status == "begins":
                findings.add(pair)
            _note(pair, compared)
            on_progress(len(compared.records), total)
        _excuse_overwritten(drawn, findings, compared)
    finally:
        compared.findings = findings.folded()
    orders = array("i", bytes(4 * len(a)))
    for order, position in enumerate((each for each in a.positions() if partners[each] != NOWHERE), 1):
        orders[position] = order
    reverse = inverse(partners, len(b))
    compared.unmatched += _unmatched(a, orders, listed)
    orders = array("i", (0 if own == NOWHERE else orders[own] for own in reverse))
    compared.unmatched += _unmatched(b, orders, {partners[position] for position in listed})


def _partners(a: Side, b: Side) -> tuple[array[int], set[int]]:
    """With the positions in A of the pairs that are listed as unmatched all the same."""
    partners = align(a, b)
    reverse = inverse(partners, len(b))
    pair_regions(b, a, reverse, partners)
    pair_regions(a, b, partners, reverse)
    replaced = stand_ins(a, b, partners, reverse)
    for own, other in replaced.items():
        partners[own] = other
    # Within one framework, an op that another has replaced is worth listing even if their results agree.
    return partners, {own for own, other in replaced.items() if a[own].framework == b[other].framework}


def _note(pair: Pair, compared: Compared) -> None:
    record, result = pair.a, pair.result
    apart = result and result.distance
    verdict = _verdict(record, apart.error if apart else None)
    figures = (apart.error, apart.cosine, apart.max_abs, apart.max_rel, apart.estimated) if apart else ()
    partner = verdict.record if pair.b.name == verdict.record else pair.b.name
    difference = Difference(verdict.record, partner, record.step, verdict.module, pair.status, *figures)
    compared.records.append(Judged(verdict, difference, pair.remark))
    is_reshaped = result and pair.status == "begins" and result.a.shape != result.b.shape
    if is_reshaped and compared.is_portioned is None:
        own, other = (([entry.shape for entry in each.inputs], each.arguments) for each in (record, pair.b))
        compared.is_portioned = own != other
    if apart and record.phase == FORWARD and not record.step and pair.status != "amplifies":
        compared.add_error(verdict.module, apart.error, pair.handed.inherited.error)


def _excuse_overwritten(drawn: dict[int, Pair], findings: Findings, compared: Compared) -> None:
    """Weights that are drawn at random, and loaded before anything uses them, are no divergence."""
    if {pair.a.name for pair in drawn.values()}.isdisjoint(each.remark for each in compared.records):
        for order, pair in drawn.items():
            findings.withdraw(pair)
            difference = Difference(*compared.records[order].difference[:4], "unchecked")
            compared.records[order] = Judged(_verdict(pair.a), difference, UNUSED_RANDOM)


def _unmatched(side: Side, orders: array[int], listed: set[int]) -> Iterator[Lone]:
    """`orders` has the number of each record's pair, from 1."""
    order = 0
    for position in side.positions():
        order = orders[position] or order
        if not orders[position] or position in listed:
            yield Lone(order, side.label, _verdict(side[position]))


def _verdict(record: Record, score: float | None = None) -> Verdict:
    """Each record that is read has its own copy of these texts."""
    op, phase, module, kind, file = map(
        sys.intern, (record.op, record.phase, record.module, record.module_type, record.file)
    )
    return Verdict(record.name, op, phase, record.step, module, file, record.line, score, module_type=kind)
