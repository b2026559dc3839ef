"""Follows a risky rounding for a few ops, to see whether one of them magnifies it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from opscope.hooks.judge.judgement import REPETITION
from opscope.hooks.judge.op_table import DIFFERENCE, Traits
from opscope.hooks.record import Record

_REMEMBERED = 8
_REPETITIONS = 8


class Risk(NamedTuple):
    waits_for: str
    """As `Fault.waits_for`. Empty if it is a finding already."""
    report: Callable[[], None]


class Risks:
    def __init__(self) -> None:
        self._by_record: dict[int, Risk] = {}
        self._repetitions: Counter[tuple[str, int]] = Counter()

    def follow(self, record: Record, traits: Traits, own: Risk | None) -> None:
        """`own` is the risk that the record itself runs."""
        line = record.file, record.line
        if own and own.waits_for == REPETITION:
            self._repetitions[line] += 1
            if self._repetitions[line] >= _REPETITIONS:
                own.report()
            return
        if own and not own.waits_for:
            own.report()
            return
        taken = [self._by_record.get(id) for entry in record.inputs for id in entry.producer_ids or (-1,)]
        if (
            last := taken and taken[-1]
        ) and last.waits_for in traits.magnifies:  # Of a division, the divisor.
            last.report()
            self._by_record = {id: risk for id, risk in self._by_record.items() if risk is not last}
            return
        risk = next(filter(None, taken), None)
        alone = traits.pointwise and len(record.inputs) == 1
        if not (risk and (traits.moves or (alone and risk.waits_for == DIFFERENCE))):
            risk = own
        if risk:
            self._by_record[record.id] = risk
            if len(self._by_record) > _REMEMBERED:
                del self._by_record[next(iter(self._by_record))]
