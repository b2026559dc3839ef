"""Tells whether a run quantises its weights or its activations, and how coarsely."""

from __future__ import annotations

import math

from opscope.client.comparison.error_model import is_float
from opscope.client.comparison.roles import common_name
from opscope.hooks.ops.record import Record, TensorEntry
from opscope.hooks.tensors.formats import eps_of

_NARROW = ("int8", "uint8", "int4", "uint4")
_INT8_STEP = 2.0**-7
_LEAST_SIZE = 32
"""Smaller tensors are zero points, flags and the like."""


class Quantisation:
    def __init__(self) -> None:
        self.at_run_time = False
        """Whether a module rounds values as it runs, so that noise can move them by a whole step."""
        self._steps: list[float] = []

    @property
    def step(self) -> float:
        """The distance between two levels over the largest, as a power of two. 0 if nothing is quantised.

        It is the upper quartile: one badly scaled tensor has few levels, and packed int4 looks like int8.
        """
        if not self._steps:
            return 0.0
        return 2.0 ** round(math.log2(sorted(self._steps)[len(self._steps) * 3 // 4]))

    def see(self, record: Record) -> None:
        name, known = common_name(record), len(self._steps)
        if name == "round":
            self._steps += filter(None, map(_step_of_whole_numbers, record.outputs))
        elif "quantize" in name or ".quantized." in record.function:
            self._steps.append(_step_of_levels(record))
        elif record.module_type and any(is_float(entry) for entry in record.outputs):
            self._steps += filter(None, map(_step_of_dtype, record.inputs))
            return
        self.at_run_time |= bool(record.module_type) and len(self._steps) > known


def _step_of_levels(record: Record) -> float:
    """A fake quantiser is given its lowest and highest level."""
    levels = [each for each in record.arguments.values() if type(each) is int][-2:]
    return 2 / (levels[1] - levels[0]) if len(levels) == 2 and levels[1] > levels[0] + 1 else _INT8_STEP


def _step_of_dtype(entry: TensorEntry) -> float:
    if entry.dtype.startswith(("float8", "float4")):
        return eps_of(entry.dtype) / 4
    return _step_of_whole_numbers(entry) if entry.dtype in _NARROW else 0.0


def _step_of_whole_numbers(entry: TensorEntry) -> float:
    span = (entry.max or 0) - (entry.min or 0)
    return 2 / span if span > 1 and math.prod(entry.shape) >= _LEAST_SIZE else 0.0
