"""A few numbers for each record of a trace: enough to pair the records off without keeping them."""

from __future__ import annotations

import bisect
import sys
from array import array

import numpy as np

from opscope.client.comparison.roles import common_name, read_by, results_of
from opscope.hooks.ops.op import COMPILED
from opscope.hooks.ops.record import FORWARD, GRADIENT, Record
from opscope.hooks.tensors.formats import eps_of

NOWHERE = -1


class Index:
    """Give it each record in turn, and then call `finish`. Records are known by their positions."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.modules = array("i")
        """The position of each record's module in `paths`."""
        self.ops, self.shapes, self.steps = array("q"), array("q"), array("q")
        """Hashes. That of an op has its step too, and is shared by its forms and its likes elsewhere."""
        self.phases = bytearray()
        """`f`, `b`, or `g` for a parameter's gradient."""
        self.module_ends = array("i")
        """The forward records after which the run leaves their module, or turns to the backward pass."""
        self.regions = array("i")
        """The forward records of compiled code."""
        self.last_overwrite = NOWHERE
        """The last record that writes to an input without reading it."""
        self.coarsest_epsilon = 0.0
        self._numbers: dict[str, int] = {}
        self._ids, self._forward_ids = array("q"), array("q")
        self._open: str | None = None

    def add(self, record: Record) -> None:
        position, is_forward = len(self.ops), record.phase == FORWARD
        if record.module not in self._numbers:
            self._numbers[sys.intern(record.module)] = len(self.paths)
            self.paths.append(sys.intern(record.module))
        self.modules.append(self._numbers[record.module])
        self.ops.append(hash((record.step, record.recomputed, common_name(record).replace("_", ""))))
        self.shapes.append(hash(tuple(entry and entry.shape for entry in results_of(record))))
        self.steps.append(hash(record.step))
        self.phases += b"f" if is_forward else b"g" if record.kind == GRADIENT else b"b"
        self._ids.append(hash(record.id))
        self._forward_ids.append(NOWHERE if record.forward_id is None else hash(record.forward_id))
        is_inside = self._open is not None and f"{record.module}.".startswith(f"{self._open}.".lstrip("."))
        if self._open is not None and not (is_forward and is_inside):
            self.module_ends.append(position - 1)
        self._open = record.module if is_forward else None
        if is_forward and record.kind == COMPILED:
            self.regions.append(position)
        if record.changed and not all(read_by(record)):
            self.last_overwrite = position
        dtypes = [entry.dtype for entry in results_of(record) if entry]
        dtypes.append(record.precision.get("autocast") or "float64")
        self.coarsest_epsilon = max(self.coarsest_epsilon, *map(eps_of, dtypes))

    def finish(self) -> None:
        if self._open is not None:
            self.module_ends.append(len(self.ops) - 1)
        self._by_id, self._by_forward_id = _Lookup(self._ids), _Lookup(self._forward_ids)
        del self._numbers, self._forward_ids

    def position(self, record_id: int | None) -> int:
        found = () if record_id is None else self._by_id[record_id]
        return found[-1] if found else NOWHERE

    def backwards(self, position: int) -> array[int]:
        """The backward records of the forward one at `position`."""
        return self._by_forward_id[self._ids[position]]


class _Lookup:
    """From a number to the positions that have it, in a tenth of a dict's memory."""

    def __init__(self, numbers: array[int]) -> None:
        values = np.frombuffer(numbers, np.int64)
        order = np.argsort(values, kind="stable")
        self._sorted = array("q", values[order].tobytes())
        self._positions = array("i", order.astype(np.intc).tobytes())

    def __getitem__(self, number: int) -> array[int]:
        start = bisect.bisect_left(self._sorted, number)
        return self._positions[start : bisect.bisect_right(self._sorted, number, start)]
