"""What each record hands on to those that use its results: rounding noise, or a divergence."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from opscope.client.comparison.error_model import growth, is_float, is_uninitialised
from opscope.client.comparison.side import Side, read_by, results_of, traits
from opscope.hooks.ops.record import Record, TensorEntry


class InheritedError(NamedTuple):
    error: float = 0.0
    """How far apart the two sides are. After a divergence, the furthest that they have been since."""
    origin: str = ""
    """The record at which they diverged. Without one, `error` is rounding noise."""
    detour: tuple[Side, Record] | None = None
    """The unmatched op that is likeliest to have changed the tensor since the sides were last compared."""
    unset: bool = False
    """Whether some of the tensor may never have been written."""


def merged(errors: Iterable[InheritedError]) -> InheritedError:
    error, origin, detour, unset = InheritedError()
    for each in errors:
        origin = each.origin if each.origin and (not origin or each.error > error) else origin
        error, detour, unset = max(error, each.error), detour or each.detour, unset or each.unset
    return InheritedError(error, origin, detour, unset)


class Upstream:
    """What each record of one side hands on. Unmatched records pass on what they were handed."""

    def __init__(self, side: Side, matched: Iterable[int]) -> None:
        self.side = side
        self.handed_on = dict.fromkeys(matched, InheritedError())

    def of(self, entry: TensorEntry) -> InheritedError:
        producers = self.side.producers(entry)
        waiting = [record for record in producers if record.id not in self.handed_on]
        while waiting:  # Not by recursion: a run of unmatched ops may be thousands long.
            record = waiting[-1]
            sources = [maker for taken in self._taken(record) for maker in self.side.producers(taken)]
            first_visit = record.id not in self.handed_on
            self.handed_on[record.id] = self._passed_through(record, sources)
            if first_visit and (unknown := [maker for maker in sources if maker.id not in self.handed_on]):
                waiting += unknown
            else:
                waiting.pop()
        return merged(self.handed_on[record.id] for record in producers)

    def _taken(self, record: Record) -> list[TensorEntry]:
        call = self.side.call_of(record)
        return [entry for entry in (*read_by(call), *record.grad_outputs) if entry]

    def _passed_through(self, record: Record, sources: list[Record]) -> InheritedError:
        handed = merged(self.handed_on.get(maker.id, InheritedError()) for maker in sources)
        call = self.side.call_of(record)
        growths = [growth(record, call, n, entry) for n, entry in enumerate(results_of(record)) if entry]
        gain = max((each.gain * each.pole for each in growths), default=1.0)
        rounding = max((each.rounding for each in growths), default=0.0)
        detour = handed.detour or ((self.side, record) if _may_change(record) else None)
        unset = handed.unset or (is_uninitialised(record))
        error = max(handed.error, rounding)
        return InheritedError(error and error * gain, handed.origin, detour, unset)


def _may_change(record: Record) -> bool:
    """False for an op that makes a tensor from nothing, or casts one to a dtype that holds it."""
    taken, made = ([entry for entry in entries if entry] for entries in (read_by(record), results_of(record)))
    if len(taken) != 1 or len(made) != 1 or not traits(record).casts:
        return bool(taken)
    return not is_float(made[0]) or made[0].inf_count != taken[0].inf_count
