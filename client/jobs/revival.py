"""Turns the plain data that a worker sends back into findings and their parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opscope.hooks.auditing.digests import Contribution, Digest, Piece, Snapshot
from opscope.hooks.auditing.findings_log import Update
from opscope.hooks.auditing.results import Evidence, Explanation, Finding, Outcome, Unchecked, Verdict, Worst
from opscope.hooks.ops.arguments import Constant, Opaque, TensorSlot
from opscope.hooks.ops.call import OpCall
from opscope.hooks.serialization.decoded import Fields, fields_of

_CLASSES: dict[str, Callable[..., Any]] = {
    kind.__name__: kind
    for kind in (
        Constant,
        Evidence,
        Explanation,
        Finding,
        Opaque,
        OpCall,
        TensorSlot,
        Unchecked,
        Update,
        Verdict,
        Worst,
        Contribution,
        Digest,
        Outcome,
        Piece,
        Snapshot,
    )
}


def revived(value: Any) -> Any:
    """A decoded value, with the stand-ins for findings and their parts turned back into those."""
    if isinstance(value, Fields):
        name, fields = fields_of(value)
        return _CLASSES[name](**revived(fields))
    if type(value) in (list, tuple):
        return type(value)(map(revived, value))
    if isinstance(value, slice):
        return slice(*revived((value.start, value.stop, value.step)))
    return {key: revived(item) for key, item in value.items()} if isinstance(value, dict) else value
