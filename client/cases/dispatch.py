"""Spreads cases over the pool, one request each, so that a crash or a timeout costs only its own case."""

from __future__ import annotations

import os
import queue
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from opscope.client.cases.result import Result
from opscope.client.cases.table import Row
from opscope.client.client import Client
from opscope.client.errors import (
    BrokerLost,
    NoSuchDevice,
    OpscopeError,
    Overloaded,
    RemoteError,
    WorkerCrashed,
)
from opscope.client.future import RequestFuture
from opscope.client.jobs.audit import revived
from opscope.client.report.wording import facts
from opscope.hooks.auditing.results import Finding
from opscope.worker.cases.case import TIMEOUT_SIGNAL, Options

_REQUESTS_PER_WORKER = 4
_BUSY_POOL_SECONDS = 0.2
_OVERHEAD_SECONDS = 600.0
"""What a case may take beyond its timeout: for imports, the reference and timing."""


class Arrival(NamedTuple):
    row: Row
    result: Result
    finding: Finding | None = None
    error: OpscopeError | None = None
    init: str | None = None
    """The file that the finding's worker ran first."""


def dispatch(client: Client, rows: Iterable[Row], options: Options) -> Iterator[Arrival]:
    """Gives each row's result as it arrives. Only a few requests wait in the broker, which others share."""
    client = client.options(timeout=options.timeout * options.repeat + _OVERHEAD_SECONDS)
    window = widest = _REQUESTS_PER_WORKER * max(2, len(client.workers()))
    waiting = deque(rows)
    running: dict[Future[Any], Row] = {}
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    outage: OpscopeError | None = None
    while waiting or running:
        if waiting and len(running) < window:
            row = waiting.popleft()
            if row.case is None:
                yield _without_running(row, options)
            elif outage:
                yield _failure(row, options, outage, {})
            else:
                future = client.submit_case(row.case, row.table, options)
                running[future] = row
                future.add_done_callback(ended.put)
            continue
        future = ended.get()
        row, error = running.pop(future), future.exception()
        if isinstance(error, Overloaded):  # It never ran, and other people's work is no error of ours.
            waiting.appendleft(row)
            window = max(len(running), 1)
            time.sleep(0 if running else _BUSY_POOL_SECONDS)
            continue
        if isinstance(error, BrokerLost | NoSuchDevice):
            outage = error
        window = min(window + 1, widest)
        yield _arrival(row, options, future)


def _without_running(row: Row, options: Options) -> Arrival:
    if row.problem:
        return Arrival(row, Result.of(row, options, "error", f"row {row.number}, {row.problem}"))
    return Arrival(row, Result.of(row, options, "skip", row.skipped))


def _arrival(row: Row, options: Options, future: RequestFuture) -> Arrival:
    info = future.info
    place: dict[str, Any] = (
        {"device": info.device, "host": info.host, "seconds": round(info.ran, 6)} if info else {}
    )
    try:
        fields = future.result()
    except OpscopeError as error:
        return _failure(row, options, error, place)
    if lost := fields.get("lost"):
        return _failure(row, options, OpscopeError(lost), place)
    init = fields.pop("init", None)
    if finding := revived(fields.pop("finding", None)):
        finding = replace(finding, file=os.path.abspath(row.table), line=row.number)
        lines = [
            f"{finding.phase}: {finding.message}",
            *(f"{label:8} {text}" for label, text in facts(finding)),
        ]
        fields["message"] = "\n".join(lines)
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
