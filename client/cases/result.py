"""How one case fared."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from opscope.client.cases.table import Row
from opscope.client.report.wording import short_path
from opscope.worker.cases.case import Options

Status = Literal["pass", "fail", "skip", "error"]


@dataclass(frozen=True, slots=True)
class Result:
    """Its fields are the keys of a case in the JSON file."""

    name: str
    status: Status
    message: str
    table: str
    row: int
    api_name: str
    fingerprint: str
    """Of the case and the options, so that `--resume` reruns a row that was edited."""
    unchecked: bool = False
    """Whether it ran, and its numbers were not judged."""
    score: float | None = None
    """Its largest error as a multiple of the allowance."""
    device: str | None = None
    host: str | None = None
    seconds: float | None = None
    """How long it held the device."""
    median: float | None = None
    iqr: float | None = None
    repro: str | None = None
    traceback: str | None = None
    explanation: dict[str, Any] | None = None
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def outcome(self) -> str:
        """Its status, with `unchecked` as one more: those never count as passes."""
        return "unchecked" if self.unchecked else self.status

    @classmethod
    def of(cls, row: Row, options: Options, status: Status, message: str, **more: Any) -> Result:
        mark = fingerprint(row, options)
        return cls(
            row.name, status, message, row.table, row.number, row.function, mark, **more, columns=row.carried
        )


def fingerprint(row: Row, options: Options) -> str:
    chips = row.case.chips if row.case else ()
    return hashlib.sha256(ascii((row.name, row.case, options, *chips)).encode()).hexdigest()[:16]


def table_label(result: Result) -> str:
    """The table's path, from the working directory if it is under it."""
    return short_path(os.path.abspath(result.table))


def tally(results: Iterable[Result]) -> Counter[str]:
    return Counter(result.outcome for result in results)
