"""How one op fared in one dtype, and the files that hold that."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

from opscope.client.cases.formats import Format, Json, JUnit
from opscope.client.cases.result import Result
from opscope.worker.sweep.cell import Cell, Status

FAILURES = ("wrong", "crash")


@dataclass(frozen=True, slots=True)
class Support:
    """Its fields are the keys of a row in the JSON file."""

    op: str
    dtype: str
    status: Status
    cases: int = 0
    """How many forward and backward calls were checked."""
    message: str = ""
    case: str = ""
    """The call that the status rests on. For `wrong`, the smallest that was found."""
    variation: str = ""
    """Which variation of a sample first showed it. Empty if a sample did."""
    known: bool = False
    """Whether the file of `--accept` has the same failure."""
    regressed: bool = False
    """Whether it is unsupported, and passed in the file of `--accept`."""
    repro: str | None = None
    explanation: dict[str, Any] | None = None
    device: str | None = None
    host: str | None = None
    seconds: float | None = None
    fingerprint: str = ""
    """Of what was run. Empty if the work was lost, so that `--resume` runs it again."""

    @property
    def outcome(self) -> str:
        return self.status

    @property
    def is_new_failure(self) -> bool:
        return self.regressed or (self.status in FAILURES and not self.known)

    @property
    def lacks_explanation(self) -> bool:
        return self.status == "wrong" and not self.explanation

    @property
    def details(self) -> list[str]:
        labelled = {"case": self.case, "found by": self.variation, "repro": self.repro}
        return [
            *self.message.splitlines(),
            *(f"{label:8} {text}" for label, text in labelled.items() if text),
        ]


def fingerprint(cell: Cell, versions: dict[str, str]) -> str:
    return hashlib.sha256(ascii((cell, versions)).encode()).hexdigest()[:16]


def _parsed(row: dict[str, Any]) -> Support:
    support = Support(**{field.name: row[field.name] for field in fields(Support) if field.name in row})
    texts = support.op, support.dtype, support.message, support.case, support.variation, support.fingerprint
    if not (
        support.status in get_args(Status)
        and isinstance(support.cases, int)
        and all(isinstance(text, str) for text in texts)
        and all(isinstance(text, str | None) for text in (support.repro, support.device, support.host))
        and math.isfinite(support.seconds or 0)
    ):
        raise ValueError(f"the row of {support.op!r} is damaged")
    return support


SWEEP_JSON = Json("sweep", "ops", _parsed)


class SweepJUnit(Format[Support]):
    """A test case for each op and dtype. Only what would make the command exit with 1 is a failure."""

    def __init__(self) -> None:
        self._cases = JUnit(None)

    def head(self, final: Sequence[Support] | None) -> str:
        return self._cases.head(None if final is None else [*map(_as_case, final)])

    def entry(self, result: Support) -> str:
        return self._cases.entry(_as_case(result))

    def tail(self, final: Sequence[Support] | None) -> str:
        return self._cases.tail(None if final is None else [])


def _as_case(support: Support) -> Result:
    status: Any = "pass" if support.status == "pass" else "skip"
    if support.is_new_failure:
        status = "fail"
    elif not support.fingerprint:
        status = "error"
    heading = f"known {support.status}" if support.known else support.status
    return Result(
        f"{support.op}[{support.dtype}]",
        status,
        f"{heading}: " + "\n".join(support.details),
        table="sweep",
        row=0,
        api_name=support.op,
        fingerprint=support.fingerprint,
        device=support.device,
        seconds=support.seconds,
        repro=support.repro,
    )
