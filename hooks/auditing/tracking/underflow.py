"""Follows values that have underflowed. They stay too small for many ops, and that is one finding."""

from __future__ import annotations

from collections.abc import Hashable

from opscope.hooks.auditing.diagnostics.precision_loss import UNDERFLOW
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.ops.record import BACKWARD, Record
from opscope.hooks.ops.traits import plain_name

_REMEMBERED = 20_000


class Underflows:
    def __init__(self) -> None:
        self._tainted: dict[int, Hashable] = {}

    def follow(self, record: Record, loss: Fault | None) -> Hashable:
        """Gives the key that the record's loss of precision shares with its repeats."""
        line = plain_name(record.op), record.file, record.line
        underflows = loss is not None and loss.rule == UNDERFLOW
        if record.phase == BACKWARD:  # Every gradient comes from one loss, along branches of like size.
            return UNDERFLOW if underflows else line
        producers = (id for entry in record.inputs for id in entry.producer_ids) if self._tainted else ()
        origin = next((self._tainted[id] for id in producers if id in self._tainted), None)
        if origin or underflows:
            self._tainted[record.id] = origin or line
            if len(self._tainted) > _REMEMBERED:
                del self._tainted[next(iter(self._tainted))]
        return origin if origin and underflows else line
