"""What a report shows, whether an audit or a comparison made it, for the terminal and the page to lay out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from opscope.hooks.auditing.results import Finding, Verdict

State = Literal["fine", "inherits", "finding", "unchecked", "unmatched"]
Tone = Literal["bad", "partial", "good"]


class Row(NamedTuple):
    """One record in the plot and the module tree."""

    verdict: Verdict
    """Its `score` is the height in the plot."""
    state: State
    remark: str = ""
    figures: Sequence[float | None] = ()
    status: str = ""
    """A finer word than the state, by which the search finds the row too."""
    estimated: bool = False
    """Whether its score and its figures are from summaries."""


class Section(NamedTuple):
    """A part of the page, between the findings and the records, that only one kind of report has."""

    template: str
    content: Any
    """The template has it under this name."""
    assets: Sequence[str] = ()
    """Its style sheets and scripts, such as `scripts/norms.js`. All of a page's scripts share one scope."""


@dataclass(frozen=True, slots=True)
class View:
    title: str
    headline: str
    tone: Tone
    findings: Sequence[tuple[Finding, bool]]
    """Each with whether it is known from an accepted report."""
    remarks: Sequence[tuple[str, str]]
    """Labelled sentences on what was not checked, and the notes."""
    rows: Callable[[], Iterable[Row]]
    score: str
    """What a row's score means."""
    limit: float | None = None
    """The score above which a record is at fault, if there is one for all."""
    figures: Sequence[str] = ()
    """The names of each row's figures."""
    aside: str = ""
    """A quiet line on what is nothing to worry about."""
    lower_bounds: Sequence[str] = ()
    """Those of `figures` that an estimated row has only a lower bound of."""
    has_steps: bool = False
    """Whether the run went past its first step, so that step 0 is worth naming too."""
    module_types: Mapping[str, str] = field(default_factory=dict)
    """By path, the classes of modules that may have no row of their own."""
    sections: Sequence[Section] = ()
