"""What a report shows, whether an audit or a comparison made it, for the terminal and the page to lay out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from opscope.hooks.auditing.results import Finding, Verdict

State = Literal["fine", "inherits", "finding", "unchecked", "unmatched"]


class Row(NamedTuple):
    """One record in the plot and the module tree."""

    verdict: Verdict
    """Its `score` is the height in the plot."""
    state: State
    remark: str = ""
    figures: Sequence[float | None] = ()


@dataclass(frozen=True, slots=True)
class View:
    title: str
    headline: str
    tone: Literal["bad", "partial", "good"]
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
