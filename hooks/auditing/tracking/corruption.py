"""Follows the results of a kernel that is wrong by orders of magnitude.

Later ops then work on values that the program would never have given them. What they lose, or get slightly
wrong, says nothing about them.
"""

from __future__ import annotations

from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.record_check import RecordCheck
from opscope.hooks.ops.record import BACKWARD, Record

GARBAGE = "its input is a wrong op's garbage"
_REMEMBERED = 20_000
_HUGE = 1e15
"""No kernel can be expected to square a value this large."""
_UNMISTAKABLE = 20
"""A result that is out by this many allowances is wrong on any input."""


class Garbage:
    def __init__(self) -> None:
        self._carriers: dict[int, None] = {}

    def follow(self, record: Record, fault: Fault | None) -> bool:
        """Whether any goes into the record. Every gradient depends on it, by way of the loss."""
        takes = bool(self._carriers) and (
            record.phase == BACKWARD
            or any(id in self._carriers for entry in record.inputs for id in entry.producer_ids)
        )
        if takes or (fault and fault.garbage):
            self._carriers[record.id] = None
            if len(self._carriers) > _REMEMBERED:
                del self._carriers[next(iter(self._carriers))]
        return takes


def garbage_explains(check: RecordCheck) -> bool:
    """Whether garbage that went in may be why a call was not right."""
    fault = check.judgement.fault
    return bool(fault and fault.excess and fault.excess < _UNMISTAKABLE) or check.takes_beyond(_HUGE)
