"""Follows the results of a kernel that is wrong by orders of magnitude.

Later ops then work on values that the program would never have given them. What they lose, or get slightly
wrong, says nothing about them.
"""

from __future__ import annotations

import numpy as np

from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.record import BACKWARD, Record

CORRUPTED = "an earlier wrong op corrupted its input"
_REMEMBERED = 20_000
_HUGE = 1e15
"""No kernel can be expected to square a value this large."""
_UNMISTAKABLE = 20
"""A result that is out by this many allowances is wrong on any input."""


class Corruption:
    def __init__(self) -> None:
        self._tainted: dict[int, None] = {}

    def follow(self, record: Record, fault: Fault | None) -> bool:
        """Whether corrupted values go into the record. Every gradient depends on them, through the loss."""
        takes = bool(self._tainted) and (
            record.phase == BACKWARD
            or any(id in self._tainted for entry in record.inputs for id in entry.producer_ids)
        )
        if takes or (fault and fault.corrupts):
            self._tainted[record.id] = None
            if len(self._tainted) > _REMEMBERED:
                del self._tainted[next(iter(self._tainted))]
        return takes


def corruption_explains(call: OpCall, fault: Fault | None) -> bool:
    """Whether corrupted inputs may be why a call was not right."""
    if fault and fault.excess and fault.excess < _UNMISTAKABLE:
        return True
    arrays = [array for array in (*call.inputs, *(call.grad_outputs or ())) if array is not None]
    return any((np.isfinite(array) & (np.abs(array).astype(float) > _HUGE)).any() for array in arrays)
