"""Which of the vendors' known deviations apply to a call."""

from __future__ import annotations

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.traits import plain_name
from opscope.hooks.vendors.deviation import Deviation
from opscope.hooks.vendors.registry import known_deviations

__all__ = ["Deviation", "covers", "deviations_for", "note_on"]


def deviations_for(call: OpCall) -> list[Deviation]:
    """A user's op has none, whatever it is called."""
    rows = known_deviations(call.device, call.framework, plain_name(call.op)) if call.builtin else ()
    return [row for row in rows if _describes(row, call)]


def covers(row: Deviation, pair: Pair, terms: float) -> bool:
    """Whether a deviation of a call applies to this one of its results."""
    is_meant = not row.inputs or (pair.role != "output" and pair.position in row.inputs)
    return is_meant and pair.dtype.name in row.dtypes and row.terms[0] <= terms <= row.terms[1]


def note_on(row: Deviation, call: OpCall) -> str:
    return (
        f"On {row.device}, {call.op} {row.cause}. That is a known deviation, so it was allowed "
        f"{row.bound:g} eps more ({row.source})."
    )


def _describes(row: Deviation, call: OpCall) -> bool:
    return (
        call.phase in row.phases
        and (not row.filters or any(array.shape[2:] in row.filters for array in call.inputs[1:2]))
        and (row.factor_above is None or _has_factor(call, row.factor_above))
    )


def _has_factor(call: OpCall, above: float) -> bool:
    return any(type(leaf) is float and above < leaf < 1 for leaf in leaves(call.template))
