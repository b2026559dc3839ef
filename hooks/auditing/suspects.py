"""What an audit keeps of each wrong call, so that it can be made again after the run and explained."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from opscope.hooks.auditing.record_check import Forward
from opscope.hooks.auditing.results import Explanation, Finding
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.frameworks.switches import Switches
from opscope.hooks.frameworks.tensors import tensors_of
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.record import Record
from opscope.hooks.recording.sink import LiveCall

_LONGEST_OFFSET = 1 << 20
"""Elements. A longer one keeps its alignment, and not all the memory that comes before the tensor."""


class Suspect(NamedTuple):
    call: OpCall
    function: Callable[..., Any] | None = None
    """None for one that its name finds."""
    reference: Callable[..., Any] | None = None


class Suspects:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, int], Suspect] = {}

    def note(self, record: Record, live: LiveCall, forward: Forward) -> None:
        """Adds to a call that has just run what no record holds, and yet may choose its kernel."""
        call = forward.call
        forward.function = live.function if call.custom else None
        if not provides(call.framework, Switches):
            return
        forward.call = replace(
            call,
            switches=adapter(call.framework, Switches).read(),
            offsets=dict(enumerate(map(_offset_of, live.inputs))),
            on_host=tuple(n for n, entry in enumerate(record.inputs) if entry.device == "cpu" != call.device),
        )

    def add(self, finding: Finding, call: OpCall, forward: Forward) -> Finding:
        """Gives the finding with an explanation that has yet to be filled."""
        copied = call.mapped(lambda array: array.copy("K"))
        self._kept[finding.record, finding.step] = Suspect(copied, forward.function, forward.reference)
        return replace(finding, explanation=Explanation.blank(finding))

    def pop(self, finding: Finding) -> Suspect | None:
        return self._kept.pop((finding.record, finding.step), None)

    def __len__(self) -> int:
        return len(self._kept)


def _offset_of(tensor: Any) -> int:
    offset = tensors.offset_of(tensor) if (tensors := tensors_of(tensor)) else 0
    return min(offset, _LONGEST_OFFSET + offset % _LONGEST_OFFSET)
