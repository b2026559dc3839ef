"""What a record reads and makes, and what kind of op it is, whatever its framework."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from opscope.hooks.frameworks.naming import Naming
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.ops.arguments import TensorSlot, leaves
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry
from opscope.hooks.ops.traits import Traits, traits_of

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
