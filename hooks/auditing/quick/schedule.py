"""Which calls a quick audit judges, and how much of each."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Hashable

from opscope.hooks.auditing.opinions.call_kind import options_of
from opscope.hooks.ops.record import Record, TensorEntry

_SAMPLED_REPEATS = frozenset(2 * 4**power for power in range(32))
"""The 2nd call of a kind, the 8th, the 32nd and so on."""
_OCTAVES = 8
"""Values are of one size within a factor of 256: up to 1/16, up to 16, up to 4096..."""


class Extent(enum.Enum):
    NONE = enum.auto()
    ONE_BLOCK = enum.auto()
    UNLESS_LARGE = enum.auto()
    """All of a call, or a few blocks of a large one."""


class Schedule:
    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self.suspects: set[Hashable] = set()
        """The kinds that have had something amiss. None of their calls is passed over."""
        self._gradient_layouts: dict[Hashable, set[Hashable]] = {}  # Those that were judged, by kind.
        self.missed_backwards: dict[Hashable, str] = {}
        """The op of each kind whose backward pass has run, but so far only for calls that were not kept."""

    def forward(self, kind: Hashable) -> Extent:
        """Counts a call."""
        self._calls[kind] += 1
        if self._calls[kind] == 1:
            return Extent.UNLESS_LARGE
        is_due = self._calls[kind] in _SAMPLED_REPEATS
        return (
            Extent.ONE_BLOCK
            if is_due or kind in self.suspects or kind in self.missed_backwards
            else Extent.NONE
        )

    def backward(self, kind: Hashable, record: Record, is_kept: bool) -> Extent:
        """`kind` is that of the forward call, and `is_kept` says whether its inputs were kept."""
        if not is_kept:
            if kind not in self._gradient_layouts:
                self.missed_backwards[kind] = record.op
            return Extent.NONE
        self.missed_backwards.pop(kind, None)
        judged = self._gradient_layouts.setdefault(kind, set())
        layout = tuple(entry and entry.strides for entry in (*record.grad_outputs, *record.grad_inputs))
        if layout in judged:
            return Extent.ONE_BLOCK
        judged.add(layout)
        return Extent.UNLESS_LARGE


def kind_of(record: Record) -> Hashable:
    """What a forward call shares with its repeats. The record need not have its outputs yet."""
    place = record.function, record.file, record.line, record.recomputed
    settings = options_of((record.args, dict(record.kwargs))), repr(record.precision), tuple(record.repeats)
    return place, settings, tuple(map(_look_of, record.inputs))


def _look_of(entry: TensorEntry) -> Hashable:
    layout = entry.dtype, entry.shape, entry.strides, entry.device, entry.requires_grad
    if not (summary := entry.summary) or math.isnan(summary.max):
        return layout
    octave = math.frexp(max(summary.max, -summary.min))[1]
    return layout, (octave + _OCTAVES // 2 - 1) // _OCTAVES, bool(summary.nan_count), bool(summary.inf_count)
