"""What the judge says of one call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from opscope.hooks.auditing.results import Evidence, Kind, Worst

REPETITION = "repetition"


@dataclass(frozen=True, slots=True)
class Fault:
    """A finding without its place in the program. The fields mean what a `Finding`'s do."""

    kind: Kind
    message: str
    worst: Worst | None = None
    excess: float | None = None
    evidence: Evidence | None = None
    waits_for: str = ""
    """For a loss that matters only later: what an op's trait `magnifies` must hold, or `REPETITION`."""
    garbage: bool = False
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
    loss: Fault | None = None
    """Set if they are correct, and yet destroy information."""
    birth: Fault | None = None
    """Set if they hold a NaN or Inf that a correct kernel gives too. Whether it does harm shows later."""

    def with_evidence(self, change: Callable[[Evidence], Evidence | None]) -> Judgement:
        fault, loss, birth = (
            replace(found, evidence=change(found.evidence)) if found and found.evidence else found
            for found in (self.fault, self.loss, self.birth)
        )
        return replace(self, fault=fault, loss=loss, birth=birth)
