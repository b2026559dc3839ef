"""What a client asks a worker to sweep: one cell of the support matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from opscope.hooks.ops.call import Array, OpCall
from opscope.worker.cases.case import TensorSpec

FRAMEWORK = "torch"
Status = Literal["pass", "wrong", "unsupported", "crash", "unchecked"]


class RecordedCall(NamedTuple):
    """A call that a model made."""

    call: OpCall
    """Without its inputs. It has `grad_strides` if it had a backward pass."""
    inputs: list[TensorSpec | Array]
    """How to make each, or the very values."""


@dataclass(frozen=True, slots=True, eq=False)
class Cell:
    op: str
    dtype: str
    recorded: tuple[RecordedCall, ...] = ()
    """Without these, the framework's own samples are run, and varied."""


class DeviceFailed(Exception):
    """A call has left the device unusable by this process."""
