"""One of the two traces of a comparison, with its names translated and its records linked."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from opscope.hooks.frameworks.naming import Naming
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.ops.arguments import TensorSlot, leaves
from opscope.hooks.ops.record import FORWARD, GRADIENT, Record, TensorEntry
from opscope.hooks.ops.traits import Traits, traits_of
from opscope.hooks.tensors.formats import eps_of
from opscope.hooks.trace.trace import Trace

_NO_TRAITS = Traits()
_REDUCE_IN_PLACE = ("all_reduce", "all_reduce_coalesced", "reduce")


def results_of(record: Record) -> Sequence[TensorEntry | None]:
    """What a record made: its outputs, or its inputs' gradients."""
    return record.outputs if record.phase == FORWARD else record.grad_inputs


def read_by(record: Record) -> Sequence[TensorEntry | None]:
    """The tensors that a record's results depend on, leaving aside a backward record's forward call.

    None stands in the place of an input that the call only writes to.
    """
    if record.phase != FORWARD:
        return record.grad_outputs
    if not record.changed:
        return record.inputs
    if traits(record).overwrites or (record.kind == "collective" and record.op not in _REDUCE_IN_PLACE):
        unread = set(record.changed)
    else:
        unread = {slot.index for slot in leaves(record.kwargs.get("out")) if isinstance(slot, TensorSlot)}
    return [None if position in unread else entry for position, entry in enumerate(record.inputs)]


class Side:
    """`names` has the common name of each module. The records after the position `last` are left out."""

    def __init__(self, label: str, trace: Trace, names: Mapping[str, str], last: int | None) -> None:
        self.label = label
        self.records = [record for record in trace[: last and last + 1] if record.kind != GRADIENT]
        filters = trace.header.get("filters") or {}
        self.has_gaps = filters.get("level") == "module" or any(
            filters.get(name) for name in ("ops", "modules", "phases")
        )
        """Whether a filter left out ops between the recorded ones."""
        self.backwards: dict[int, list[Record]] = defaultdict(list)
        """By the id of their forward record."""
        self._positions = {record.id: position for position, record in enumerate(self.records)}
        for record in self.records:
            if record.forward_id is not None:
                self.backwards[record.forward_id].append(record)
        self._modules = names

    def module(self, record: Record) -> str:
        return self._modules[record.module]

    def op(self, record: Record) -> str:
        """A name that the op shares with its in-place form, and with its like in another framework."""
        return common_name(record).replace("_", "")

    def coarsest_epsilon(self) -> float:
        dtypes = {entry.dtype for record in self.records for entry in results_of(record) if entry}
        dtypes |= {record.precision.get("autocast") or "float64" for record in self.records}
        return max((eps_of(dtype) for dtype in dtypes), default=0.0)

    def framework(self, record_id: int) -> str:
        return self.records[self._positions[record_id]].framework

    def find(self, record_id: int | None) -> Record | None:
        return self.records[self._positions[record_id]] if record_id in self._positions else None

    def call_of(self, record: Record) -> Record:
        """The forward record of a backward one, if the trace has it. Otherwise the record itself."""
        return self.find(record.forward_id) or record

    def producers(self, entry: TensorEntry) -> list[Record]:
        return [record for record in map(self.find, entry.producer_ids) if record]

    def neighbours(self, record: Record) -> list[Record | None]:
        """The records just before and just after."""
        here = self._positions[record.id]
        return [self.records[n] if 0 <= n < len(self.records) else None for n in (here - 1, here + 1)]

    @functools.cached_property
    def buffer_views(self) -> set[int]:
        """The ids of the records whose results are only ever written over, whatever they held before."""
        read: set[int] = set()
        written: set[int] = set()
        views = set()
        for record in reversed(self.records):
            is_view = record.id in written and record.id not in read and not record.changed
            if is_view and traits(record).moves:
                views.add(record.id)
            for entry, used in zip(record.inputs, read_by(record), strict=False):
                (read if used and record.id not in views else written).update(entry.producer_ids)
        return views

    def module_ends(self) -> Iterator[Record]:
        """The forward records after which the run leaves their module, or turns to the backward pass."""
        for record, following in zip(self.records, [*self.records[1:], None], strict=True):
            if record.phase != FORWARD:
                continue
            inside = following and f"{following.module}.".startswith(f"{record.module}.".lstrip("."))
            if not following or not inside or following.phase != FORWARD:
                yield record


def common_name(record: Record) -> str:
    """PyTorch's name for the op, without the marks of an in-place or a foreach form."""
    return _common_name(record.framework, record.op)


def traits(record: Record) -> Traits:
    """A user's op has none, whatever it is called. A module may have those of the op that it is named for."""
    return _NO_TRAITS if record.kind == "custom" else traits_of(common_name(record))


@functools.lru_cache(maxsize=4096)
def _common_name(framework: str, op: str) -> str:
    names = adapter(framework, Naming).ops if provides(framework, Naming) else {}
    return names.get(op, op).lower().strip("_").removeprefix("foreach_")
