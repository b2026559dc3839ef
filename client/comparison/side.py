"""One of the two traces of a comparison, with its names translated. Records are read as they are needed."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping

from opscope.client.comparison.index import NOWHERE, Index
from opscope.client.comparison.roles import read_by, traits
from opscope.hooks.ops.record import Record, TensorEntry
from opscope.hooks.trace.trace import Trace

_REMEMBERED = 512
FORWARDS, BACKWARDS = b"f", b"b"
_LEFT_OUT = ord("-")


class Side:
    """`names` has the common name of each module. The records after the position `last` are left out."""

    def __init__(self, label: str, trace: Trace, index: Index, names: Mapping[str, str], last: int | None):
        self.label, self.index = label, index
        filters = trace.header.get("filters") or {}
        self.has_gaps = filters.get("level") == "module" or any(
            filters.get(name) for name in ("ops", "modules", "phases")
        )
        """Whether a filter left out ops between the recorded ones."""
        self.phases = index.phases[: None if last is None else last + 1]
        self.rounding_of_fused: dict[int, float] = {}
        """By position: the error that rounding may leave in a record that stands for many."""
        self._names = [names[path] for path in index.paths]
        self._read = functools.lru_cache(_REMEMBERED)(trace.__getitem__)
        self._fused: dict[int, Record] = {}
        self._fused_into: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.phases)

    def __getitem__(self, position: int) -> Record:
        return self._fused.get(position) or self._read(position)

    def positions(self, phases: bytes = FORWARDS + BACKWARDS) -> Iterator[int]:
        return (position for position, phase in enumerate(self.phases) if phase in phases)

    def position(self, record_id: int | None) -> int:
        position = self.index.position(record_id)
        return self._fused_into.get(position, position) if position < len(self) else NOWHERE

    def module(self, position: int) -> str:
        return self._names[self.index.modules[position]]

    def call(self, position: int) -> Hashable:
        """The same for calls of one op, in one step and module."""
        return self.index.ops[position], self.module(position)

    def backwards(self, position: int) -> list[int]:
        return [each for each in self.index.backwards(position) if each < len(self)]

    def call_of(self, record: Record) -> Record:
        """The forward record of a backward one, if the trace has it. Otherwise the record itself."""
        position = self.position(record.forward_id)
        return record if position == NOWHERE else self[position]

    def makers(self, entry: TensorEntry) -> list[int]:
        positions = dict.fromkeys(map(self.position, entry.producer_ids))
        return [position for position in positions if position != NOWHERE]

    def producers(self, entry: TensorEntry) -> list[Record]:
        return [self[position] for position in self.makers(entry)]

    def fuse(self, positions: Iterable[int], record: Record, rounding: float) -> int:
        """Makes `record` stand for those at `positions`, in the place of the last. Gives that place."""
        *others, last = sorted(positions)
        for position in others:
            self.phases[position], self._fused_into[position] = _LEFT_OUT, last
        self._fused[last], self.rounding_of_fused[last] = record, rounding
        return last

    @functools.cached_property
    def buffer_views(self) -> set[int]:
        """The positions of the records whose results are only ever written over, whatever they held."""
        read: set[int] = set()
        written: set[int] = set()
        views = set()
        forwards = array("i", self.positions(FORWARDS) if self.index.last_overwrite != NOWHERE else ())
        for position in reversed(forwards):
            record = self[position]
            if position in written and position not in read and not record.changed and traits(record).moves:
                views.add(position)
            read.discard(position)
            for entry, used in zip(record.inputs, read_by(record), strict=False):
                (read if used and position not in views else written).update(self.makers(entry))
        return views
