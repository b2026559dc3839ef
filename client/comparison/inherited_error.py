"""What each record hands on to those that use its results: rounding noise, or a divergence."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from opscope.client.comparison.error_model import growth, is_float, is_uninitialised
from opscope.client.comparison.index import NOWHERE
from opscope.client.comparison.roles import read_by, results_of, traits
from opscope.client.comparison.side import Side
from opscope.hooks.ops.record import Record, TensorEntry


class InheritedError(NamedTuple):
    error: float = 0.0
    """How far apart the two sides are. After a divergence, the furthest that they have been since."""
    origin: str = ""
    """The record at which they diverged. Without one, `error` is rounding noise."""
    detour: tuple[Side, int] | None = None
    """The unmatched op that is likeliest to have changed the tensor since the sides were last compared."""
    unset: bool = False
    """Whether some of the tensor may never have been written."""


_NOTHING = InheritedError()


def merged(errors: Iterable[InheritedError]) -> InheritedError:
    error, origin, detour, unset = InheritedError()
    for each in errors:
        origin = each.origin if each.origin and (not origin or each.error > error) else origin
        error, detour, unset = max(error, each.error), detour or each.detour, unset or each.unset
    return InheritedError(error, origin, detour, unset) if error or origin or detour or unset else _NOTHING


class Upstream:
    """What each record of one side hands on. Unmatched records pass on what they were handed."""

    def __init__(self, side: Side, partners: Iterable[int]) -> None:
        self.side = side
        self.handed_on = [None if partner == NOWHERE else _NOTHING for partner in partners]

    def of(self, entry: TensorEntry) -> InheritedError:
        makers = self.side.makers(entry)
        waiting = self._unknown(makers)
        while waiting:  # Not by recursion: a run of unmatched ops may be thousands long.
            position = waiting[-1]
            sources = [maker for taken in self._taken(position) for maker in self.side.makers(taken)]
            first_visit = self.handed_on[position] is None
            self.handed_on[position] = self._passed_through(position, sources)
            if first_visit and (unknown := self._unknown(sources)):
                waiting += unknown
            else:
                waiting.pop()
        return self.at(makers)

    def at(self, positions: Iterable[int]) -> InheritedError:
        return merged(self.handed_on[position] or _NOTHING for position in positions)

    def _unknown(self, positions: list[int]) -> list[int]:
        return [position for position in positions if self.handed_on[position] is None]

    def _taken(self, position: int) -> list[TensorEntry]:
        record = self.side[position]
        return [entry for entry in (*read_by(self.side.call_of(record)), *record.grad_outputs) if entry]

    def _passed_through(self, position: int, sources: list[int]) -> InheritedError:
        handed, record = self.at(sources), self.side[position]
        call = self.side.call_of(record)
        growths = [growth(record, call, n, entry) for n, entry in enumerate(results_of(record)) if entry]
        gain = max((each.gain * each.pole for each in growths), default=1.0)
        rounding = max((each.rounding for each in growths), default=0.0)
        detour = handed.detour or ((self.side, position) if _may_change(record) else None)
        unset = handed.unset or (is_uninitialised(record))
        error = max(handed.error, rounding)
        return InheritedError(error and error * gain, handed.origin, detour, unset)


def _may_change(record: Record) -> bool:
    """False for an op that makes a tensor from nothing, or casts one to a dtype that holds it."""
    taken, made = ([entry for entry in entries if entry] for entries in (read_by(record), results_of(record)))
    if len(taken) != 1 or len(made) != 1 or not traits(record).casts:
        return bool(taken)
    return not is_float(made[0]) or made[0].inf_count != taken[0].inf_count
