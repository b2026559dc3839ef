"""What an audit concludes: the values that cross from the worker to the client."""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from opscope.hooks.auditing.digests import Contribution, Snapshot
from opscope.hooks.auditing.gaps import LOST, NOTHING_TO_JUDGE, REPEAT
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.record import Record

Kind = Literal["wrong", "nonfinite", "lossy", "diverged", "crash", "drifted"]
Role = Literal["output", "changed", "grad_input", "memory"]
L = TypeVar("L", bound="Location")


@dataclass(frozen=True, slots=True)
class Location:
    """A record's name, and its place in the run and in the source."""

    record: str
    op: str
    phase: str
    step: int
    module: str
    file: str
    line: int

    @classmethod
    def at(cls: type[L], record: Record, *args: Any, **kwargs: Any) -> L:
        """The other arguments are a subclass's own fields."""
        place = record.name, record.op, record.phase, record.step, record.module, record.file, record.line
        return cls(*place, *args, **kwargs)


@dataclass(frozen=True, slots=True)
class Verdict(Location):
    """How one record fared."""

    score: float | None = None
    """Its error as a multiple of its allowance, so 1 is the limit. Finite; None if it was not checked."""
    module_type: str = field(default="", kw_only=True)
    share: float = field(default=1.0, kw_only=True)
    """How much of its results was judged. Less than all only in a quick audit."""
    rank: int | None = field(default=None, kw_only=True)
    """Set when the outcomes of a job's ranks are merged."""

    @classmethod
    def at(cls, record: Record, *args: Any, **kwargs: Any) -> Verdict:
        return super(Verdict, cls).at(record, *args, module_type=record.module_type, **kwargs)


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
    """Whether it lies in an output, an input that was changed, an input's gradient, or an input's memory."""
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
    source: str = ""
    """For compiled code: what `Subgraph.source` gave."""

    @classmethod
    def of_a_check(cls, call: OpCall) -> Evidence:
        """For a repro that makes its own check, and gives True if that passes."""
        return cls(call, np.array(True), np.zeros(()))


@dataclass(frozen=True, slots=True)
class Finding(Location):
    """One fault, at the first record that shows it."""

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
    lines: tuple[int, ...] = ()
    """In compiled code: the fewest lines of `file` that show the fault, `line` among them."""
    stage: str | None = None
    """The stage of the compiler at which the fault enters."""
    kernels: tuple[str, ...] = ()
    """Those that the compiler generates for `lines`."""
    remedies: tuple[str, ...] = ()
    """Each was tried, and made the fault go away."""
    evidence: Evidence | None = field(default=None, repr=False, compare=False)
    """None if its tensors were too large to send."""
    rule: str = ""
    """For `lossy`: the id of the lint rule that it breaks."""
    input_names: tuple[str, ...] = ()
    """The op's own name for each of `inputs`, such as `bias`. Empty or missing where it has none."""
    rank: int | None = None
    """In a run with ranks, the one that this describes."""
    ranks: tuple[int, ...] = ()
    """In an audit, all the ranks that have the fault."""
    also_in: tuple[Verdict, ...] = field(default=(), repr=False)
    """More records that the page marks: the other ranks', or the one at which a comparison noticed it."""
    explanation: Explanation | None = None
    """Under `--explain`, for the fault of one op's kernel."""


@dataclass(frozen=True, slots=True)
class Explanation:
    """What rerunning a finding's call on its device has shown."""

    smallest_shapes: tuple[tuple[int, ...], ...]
    """Those of the inputs of the smallest call that was seen to fail."""
    smallest_call: str = ""
    own_values: tuple[str, ...] = ()
    """The tensors of that call that still hold values of the run. The others' are made up."""
    goes_away_when: tuple[str, ...] = ()
    stays_when: tuple[str, ...] = ()
    """Changes to the finding's own call, each tried alone: those that mended it, and those that did not."""
    pattern: str = ""
    """Where the wrong elements lie, if there is an order to that."""
    runs: int = 0
    wrong_runs: int = 0
    same_bits: bool = False
    """These three are of the finding's own call, made again by itself."""
    notes: tuple[str, ...] = ()
    smallest: Finding | None = field(default=None, repr=False, compare=False)
    """That of the smallest call, for its repro."""

    @classmethod
    def blank(cls, finding: Finding) -> Explanation:
        return cls(tuple(shape for shape, _ in finding.inputs))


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
    activity: str = ""
    """What the audit is busy with, if that is slow and judges no record."""
    unseen: dict[str, str] = field(default_factory=dict)
    """The regions that ran and have no records, each with advice. They are among the notes too."""
    bypassed: list[str] = field(default_factory=list)
    """The ops that ran on the host's reference, in place of the device."""
    module_types: dict[str, str] = field(default_factory=dict)
    """By path, the classes of the modules that call others, and so may have no record of their own."""
    init: str | None = None
    """The file that the worker ran first, which a repro must run too."""
    contributions: list[Contribution] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    """These two are one rank's, and are judged when the ranks' outcomes are merged."""

    @property
    def checked(self) -> int:
        return len(self.verdicts) - len(self.unchecked)

    @property
    def unjudged(self) -> list[Unchecked]:
        """The unchecked records that computed something, and so could be wrong, and were to be judged."""
        no_gaps = NOTHING_TO_JUDGE | {REPEAT}
        return [record for record in self.unchecked if record.reason not in no_gaps]

    @property
    def passed_over(self) -> list[Unchecked]:
        """The repeats that a quick audit left out of its sample."""
        return [record for record in self.unchecked if record.reason == REPEAT]

    @property
    def in_part(self) -> list[Verdict]:
        """The records of which a quick audit judged only some rows."""
        return [verdict for verdict in self.verdicts if verdict.share < 1]

    @property
    def lost(self) -> list[Unchecked]:
        """Those of them that opscope should have judged."""
        return [record for record in self.unchecked if record.reason in LOST]


def source_around(file: str, line: int) -> tuple[tuple[int, str], ...]:
    """The numbered lines near `line`. Empty if this host does not have the file."""
    near = list(enumerate(linecache.getlines(file), 1))[max(line - 4, 0) : line + 3]
    return tuple((number, text.rstrip()) for number, text in near)
