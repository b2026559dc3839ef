"""What an audit concludes: the values that cross from the worker to the client."""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field
from typing import Literal

from opscope.hooks.ops.call import Array, OpCall

Kind = Literal["wrong", "nonfinite", "lossy", "diverged"]
Role = Literal["output", "changed", "grad_input"]


@dataclass(frozen=True, slots=True)
class Verdict:
    """How one record fared."""

    record: str
    op: str
    phase: str
    step: int
    module: str
    file: str
    line: int
    score: float | None = None
    """Its error as a multiple of its allowance, so 1 is the limit. Finite; None if it was not checked."""


@dataclass(frozen=True, slots=True)
class Unchecked:
    record: str
    op: str
    reason: str
    """One of a few short phrases, so that records can be counted by it."""
    detail: str = ""
    """Such as the error that the reference raised."""


@dataclass(frozen=True, slots=True)
class Worst:
    """The element that shows a finding best."""

    role: Role
    """Whether it lies in an output, in an input that was changed in place, or in an input's gradient."""
    position: int
    """Which of those tensors, counted as the record counts them."""
    index: tuple[int, ...]
    got: float
    expected: float
    """From the float64 replay. Both may be NaN or infinite."""
    allowance: float
    """How far from `expected` this element could have been."""


@dataclass(frozen=True, slots=True)
class Evidence:
    """Enough to show a finding again without the model or the judge."""

    call: OpCall
    """As it was judged: attention's dropout is off."""
    expected: Array
    """The tensor that `Worst` points into, from the float64 replay."""
    allowance: Array
    """Per element, or a 0-d array for all. At least the worst element lies outside it.

    For a finding that no single element proves, such as a bias, this is what correct rounding explains.
    """


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault, at the first record that shows it."""

    record: str
    op: str
    phase: str
    step: int
    module: str
    file: str
    line: int
    kind: Kind
    message: str
    module_type: str = ""
    inputs: tuple[tuple[tuple[int, ...], str], ...] = ()
    """The shape and dtype of each forward input."""
    outputs: tuple[tuple[tuple[int, ...], str], ...] = ()
    """Those of each output, or of each gradient that a backward call gave."""
    worst: Worst | None = None
    """None where no element is to blame, as for a wrong shape."""
    excess: float | None = None
    """For `wrong`: the error as a multiple of the allowance. Finite; None for a NaN or a wrong integer."""
    repeats: tuple[Verdict, ...] = ()
    """The other records that show the same fault."""
    source: tuple[tuple[int, str], ...] = ()
    """The numbered lines around `line`."""
    evidence: Evidence | None = field(default=None, repr=False, compare=False)
    """None if its tensors were too large to send."""


@dataclass(slots=True)
class Outcome:
    """An audit so far."""

    findings: list[Finding] = field(default_factory=list)
    """The likeliest root cause first."""
    verdicts: list[Verdict] = field(default_factory=list)
    """One per record, in execution order."""
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    device: str = ""
    last_op: str = ""
    """If the run ended early: the record that was running or ran last, and where."""

    @property
    def checked(self) -> int:
        return len(self.verdicts) - len(self.unchecked)


@dataclass(slots=True)
class Update:
    """What has changed in an `Outcome`. Findings go by a number, since a later op may clear one."""

    verdicts: list[Verdict] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: dict[int, Finding] = field(default_factory=dict)
    repeats: list[tuple[int, Verdict]] = field(default_factory=list)
    standing: list[int] | None = None
    """The findings that hold now, in order. None if they are the same as before."""
    last_op: str = ""


def source_around(file: str, line: int) -> tuple[tuple[int, str], ...]:
    """The numbered lines near `line`. Empty if this host does not have the file."""
    near = list(enumerate(linecache.getlines(file), 1))[max(line - 4, 0) : line + 3]
    return tuple((number, text.rstrip()) for number, text in near)
