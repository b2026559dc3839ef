"""Follows a risky rounding for a few ops, to see whether one of them magnifies it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from opscope.hooks.auditing.judgement import REPETITION, Fault
from opscope.hooks.ops.record import Record, TensorEntry
from opscope.hooks.ops.traits import DIFFERENCE, FACTOR, RAMP, Traits

_REMEMBERED = 8
_REMEMBERED_FACTORS = 256  # They are small, and cast with the whole model, long before their use.
_REPETITIONS = 8


class Risk(NamedTuple):
    loss: Fault
    report: Callable[[], None]


class Risks:
    def __init__(self) -> None:
        self._carried: dict[str, dict[int, Risk]] = defaultdict(dict)  # By what it waits for, then by record.
        self._repetitions: Counter[tuple[str, str, int]] = Counter()

    def follow(self, record: Record, traits: Traits, own: Risk | None) -> None:
        """`own` is the risk that the record itself runs."""
        if own and not own.loss.waits_for:
            own.report()
        elif own and own.loss.waits_for == REPETITION:
            line = record.op, record.file, record.line
            self._repetitions[line] += 1
            if self._repetitions[line] >= _REPETITIONS:
                own.report()
        elif magnified := self._magnified(record, traits):
            magnified[0].report()
            for risk in magnified:
                kind = risk.loss.waits_for
                self._carried[kind] = {
                    id: kept for id, kept in self._carried[kind].items() if kept is not risk
                }
        else:
            taken = [
                risk
                for kind, risks in self._carried.items()
                if risks and _passes_on(kind, record, traits)
                for entry in record.inputs
                for risk in self._held(kind, entry)
            ]
            for risk in ([own] if own else []) + taken:  # The earlier rounding is the root cause.
                self._carry(record, risk)

    def _held(self, kind: str, entry: TensorEntry) -> list[Risk]:
        return [risk for id in entry.producer_ids if (risk := self._carried[kind].get(id))]

    def _magnified(self, record: Record, traits: Traits) -> list[Risk]:
        return [
            risk
            for kind in traits.magnifies
            for entry in record.inputs[-1:]  # A divisor, an angle, an attention's bias or a grid.
            for risk in self._held(kind, entry)
            if kind != FACTOR or _radians_lost(risk.loss, entry) >= 1
        ]

    def _carry(self, record: Record, risk: Risk) -> None:
        risks = self._carried[risk.loss.waits_for]
        risks[record.id] = risk
        if len(risks) > (_REMEMBERED_FACTORS if risk.loss.waits_for == FACTOR else _REMEMBERED):
            del risks[next(iter(risks))]


def _passes_on(kind: str, record: Record, traits: Traits) -> bool:
    """Whether a rounding of this kind that goes into the record is as dangerous in what comes out."""
    if kind == DIFFERENCE:
        return traits.moves or (traits.pointwise and len(record.inputs) == 1)
    shifts = traits.adds or traits.subtracts
    return traits.moves or (kind in (RAMP, FACTOR) and traits.scales) or (kind == RAMP and shifts)


def _radians_lost(factor: Fault, angles: TensorEntry) -> float:
    worst = factor.worst
    if not worst or not worst.expected:
        return 0.0
    return abs(worst.got / worst.expected - 1) * max(angles.max or 0, -(angles.min or 0))
