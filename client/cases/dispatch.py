"""Spreads cases over the pool, one request each, so that a crash or a timeout costs only its own case."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opscope.client.cases.explaining import explained
from opscope.client.cases.result import Result
from opscope.client.cases.spread import OVERHEAD_SECONDS, spread
from opscope.client.cases.table import Row
from opscope.client.client import Client
from opscope.client.errors import (
    OpscopeError,
    RemoteError,
    WorkerCrashed,
)
from opscope.client.future import RequestFuture
from opscope.client.jobs.case import case_request
from opscope.client.jobs.revival import revived
from opscope.client.report import wording
from opscope.client.report.explanation import explanation_form
from opscope.hooks.auditing.results import Finding
from opscope.worker.cases.case import TIMEOUT_SIGNAL, Options


class Arrival(NamedTuple):
    row: Row
    result: Result
    finding: Finding | None = None
    error: OpscopeError | None = None
    init: str | None = None
    """The file that the finding's worker ran first."""


def dispatch(client: Client, rows: Sequence[Row], options: Options) -> Iterator[Arrival]:
    """Gives each row's result as it arrives."""
    client = client.options(timeout=options.timeout * options.repeat + OVERHEAD_SECONDS)

    def submit(row: Row) -> RequestFuture:
        assert row.case
        return client.submit_case(row.case, row.table, options)

    yield from (_without_running(row, options) for row in rows if row.case is None)
    for row, fields, place in spread(client, deque(row for row in rows if row.case), submit):
        if isinstance(fields, OpscopeError):
            yield _failure(row, options, fields, place)
        elif (finding := revived(fields.pop("finding", None))) and options.explain and row.case:
            request = case_request(row.case, row.table, options)
            for each in explained(client, finding, fields.pop("call", None), place, request):
                yield _arrival(row, options, fields, each, place)
        else:
            yield _arrival(row, options, fields, finding, place)


def _without_running(row: Row, options: Options) -> Arrival:
    if row.problem:
        return Arrival(row, Result.of(row, options, "error", f"row {row.number}, {row.problem}"))
    return Arrival(row, Result.of(row, options, "skip", row.skipped))


def _arrival(
    row: Row, options: Options, fields: dict[str, Any], finding: Finding | None, place: dict[str, Any]
) -> Arrival:
    if lost := fields.get("lost"):
        return _failure(row, options, OpscopeError(lost), place)
    init = fields.pop("init", None)
    if finding:
        finding = replace(finding, file=os.path.abspath(row.table), line=row.number)
        lines = [
            f"{finding.phase}: {wording.message(finding)}",
            *(f"{label:8} {text}" for label, text in wording.facts(finding)),
        ]
        fields |= {"message": "\n".join(lines), "explanation": explanation_form(finding)}
    elif fields["status"] == "error":
        fields["message"] = f"row {row.number}, {fields['message']}"
    return Arrival(row, Result.of(row, options, **fields, **place), finding, init=init)


def _failure(row: Row, options: Options, error: OpscopeError, place: dict[str, Any]) -> Arrival:
    if isinstance(error, RemoteError):
        message = f"row {row.number}: the call raised {error.type}: {error.message}"
    elif isinstance(error, WorkerCrashed) and error.signal == TIMEOUT_SIGNAL.name:
        message = f"timeout: the call ran for more than {options.timeout:g} s, and was stopped"
    else:
        message = f"{type(error).__name__}: {getattr(error, 'message', error)}"
    traceback = getattr(error, "traceback", "") or None
    return Arrival(row, Result.of(row, options, "error", message, traceback=traceback, **place), error=error)
