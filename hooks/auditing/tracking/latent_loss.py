"""Follows a latent precision loss for a few ops, to see whether one of them magnifies it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.ops.record import Record, TensorEntry
from opscope.hooks.ops.traits import Rounding, Traits

_REMEMBERED = 8
_REMEMBERED_FACTORS = 256  # They are small, and cast with the whole model, long before their use.
_REPETITIONS = 8


class PrecisionLoss(NamedTuple):
    fault: Fault
    report: Callable[[], object]


class PrecisionLosses:
    def __init__(self) -> None:
        self._carried: dict[Rounding | None, dict[int, PrecisionLoss]] = defaultdict(dict)  # Then by record.
        self._repetitions: Counter[tuple[str, str, int]] = Counter()

    def follow(self, record: Record, traits: Traits, own: PrecisionLoss | None) -> None:
        """`own` is the record's own loss, which may be latent or not."""
        if own and not own.fault.latent:
            own.report()
        elif own and own.fault.latent is Rounding.UPDATE:
            line = record.op, record.file, record.line
            self._repetitions[line] += 1
            if self._repetitions[line] >= _REPETITIONS:
                own.report()
        elif magnified := self._magnified(record, traits):
            magnified[0].report()
            for loss in magnified:
                kind = loss.fault.latent
                self._carried[kind] = {
                    id: kept for id, kept in self._carried[kind].items() if kept is not loss
                }
        else:
            taken = [
                loss
                for kind, losses in self._carried.items()
                if losses and _passes_on(kind, record, traits)
                for entry in record.inputs
                for loss in self._held(kind, entry)
            ]
            for loss in ([own] if own else []) + taken:  # The earlier rounding is the root cause.
                self._carry(record, loss)

    def _held(self, kind: Rounding | None, entry: TensorEntry) -> list[PrecisionLoss]:
        return [loss for id in entry.producer_ids if (loss := self._carried[kind].get(id))]

    def _magnified(self, record: Record, traits: Traits) -> list[PrecisionLoss]:
        return [
            loss
            for kind in traits.magnifies
            for entry in record.inputs[-1:]  # A divisor, an angle, an attention's bias or a grid.
            for loss in self._held(kind, entry)
            if kind != Rounding.FACTOR or _radians_lost(loss.fault, entry) >= 1
        ]

    def _carry(self, record: Record, loss: PrecisionLoss) -> None:
        losses = self._carried[loss.fault.latent]
        losses[record.id] = loss
        if len(losses) > (_REMEMBERED_FACTORS if loss.fault.latent == Rounding.FACTOR else _REMEMBERED):
            del losses[next(iter(losses))]


def _passes_on(kind: Rounding | None, record: Record, traits: Traits) -> bool:
    """Whether a rounding of this kind that goes into the record is as dangerous in what comes out."""
    if kind == Rounding.DIFFERENCE:
        return traits.moves or (traits.pointwise and len(record.inputs) == 1)
    shifts = traits.adds or traits.subtracts
    return (
        traits.moves
        or (kind in (Rounding.RAMP, Rounding.FACTOR) and traits.scales)
        or (kind == Rounding.RAMP and shifts)
    )


def _radians_lost(factor: Fault, angles: TensorEntry) -> float:
    worst = factor.worst
    if not worst or not worst.expected:
        return 0.0
    return abs(worst.got / worst.expected - 1) * max(angles.max or 0, -(angles.min or 0))
