"""What the judge says of one call."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace

from opscope.hooks.auditing.results import Evidence, Kind, Worst
from opscope.hooks.ops.traits import Rounding


class Manner(enum.Enum):
    """How a large call is judged. Each way covers all of its results."""

    AT_ONCE = enum.auto()
    """In one piece, unless it is huge. So a NaN or Inf has its exact count and a repro."""
    IN_BLOCKS = enum.auto()
    QUICKLY = enum.auto()
    """In blocks, and with a second opinion on a few of its values at most."""


@dataclass(frozen=True, slots=True)
class Fault:
    """A finding without its place in the program. The fields mean what a `Finding`'s do."""

    kind: Kind
    message: str
    worst: Worst | None = None
    excess: float | None = None
    evidence: Evidence | None = None
    rule: str = ""
    latent: Rounding | None = None
    """Set for a precision loss that matters only if something magnifies it."""
    corrupts: bool = False
    """Whether a wrong result is of another order of magnitude than the right one."""


@dataclass(frozen=True, slots=True)
class Judgement:
    score: float | None = None
    """The error as a multiple of its allowance. None if the call could not be checked."""
    reason: str = ""
    detail: str = ""
    """Why it could not, as in `Unchecked`."""
    fault: Fault | None = None
    """Set if the results are not what a correct kernel gives."""
    precision_loss: Fault | None = None
    """Set if they are correct, and yet destroy information."""
    nonfinite: Fault | None = None
    """Set if they hold a NaN or Inf that a correct kernel gives too. Whether it does harm shows later."""
    notes: tuple[str, ...] = ()
    """What the user should know of a call that passes, such as a known deviation that it needed."""
    share: float = 1.0
    """How much of the results was judged."""

    def with_evidence(self, change: Callable[[Evidence], Evidence | None]) -> Judgement:
        fault, precision_loss, nonfinite = (
            replace(found, evidence=change(found.evidence)) if found and found.evidence else found
            for found in (self.fault, self.precision_loss, self.nonfinite)
        )
        return replace(self, fault=fault, precision_loss=precision_loss, nonfinite=nonfinite)
