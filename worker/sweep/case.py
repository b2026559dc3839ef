"""One case of a sweep."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from opscope.hooks.auditing.trials.layouts import Layout
from opscope.hooks.ops.call import OpCall


class Form(enum.Enum):
    """Where a call leaves its results."""

    RETURNED = enum.auto()
    IN_PLACE = enum.auto()
    OUT = enum.auto()


@dataclass(frozen=True, slots=True)
class Case:
    call: OpCall
    """A forward call that returns its results, whatever the `form`. The judge is given this one."""
    variation: str = ""
    """How it differs from a sample. A sample is known to be valid, and a variation is not."""
    form: Form = Form.RETURNED
    layout: Layout | None = None
    """Of the tensors that have the results' shapes: those given as `out=`, and the gradients sent back."""
    backward: bool = True
