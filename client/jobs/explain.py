"""The client's side of `--explain`.

Each finding is explained by a request of its own, after the work that found it has ended. So a trial that
crashes or hangs costs one worker process and nothing else: another goes on from what had been learned.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opscope.client.errors import OpscopeError, RemoteError, WorkerCrashed
from opscope.client.future import RequestFuture
from opscope.client.jobs.revival import revived
from opscope.client.request import Request
from opscope.hooks.auditing.results import Explanation, Finding
from opscope.worker.cases.case import TIMEOUT_SIGNAL

_BUDGET_SECONDS = 30
_MOST_SECONDS = 10**6
_HANG_SHARE, _SHORTEST_HANG_SECONDS = 0.25, 5.0
_MOST_ATTEMPTS = 8


def budget_seconds() -> float:
    """For each finding. Ask before the work, so that a wrong value is refused at once."""
    text = os.environ.get("OPSCOPE_EXPLAIN_SECONDS", "").strip() or str(_BUDGET_SECONDS)
    if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) <= _MOST_SECONDS):
        raise ValueError(
            f"OPSCOPE_EXPLAIN_SECONDS is {text!r}; give seconds above 0 and up to {_MOST_SECONDS:,}"
        )
    return float(text)


def explain(
    finding: Finding,
    send: Callable[[Request], RequestFuture],
    request: Request,
    take: Callable[[Finding], None],
) -> None:
    """Gives `take` the finding each time that its explanation grows, or a trial begins.

    `request` says where the finding came from, and `send` sends it to the device that it was found on.
    """
    _Inquiry(finding, take).run(send, request, budget_seconds())


def with_note(finding: Finding, note: str) -> Finding:
    explanation = finding.explanation or Explanation.blank(finding)
    return replace(finding, explanation=replace(explanation, notes=(*explanation.notes, note)))


class _Inquiry:
    def __init__(self, finding: Finding, take: Callable[[Finding], None]) -> None:
        self._take = take
        self._keep(replace(finding, explanation=finding.explanation or Explanation.blank(finding)))
        self._label = ""
        self._began = math.inf

    def run(self, send: Callable[[Request], RequestFuture], request: Request, budget: float) -> None:
        fatal: list[str] = []
        left = budget
        while left > 0 and len(fatal) < _MOST_ATTEMPTS:
            self._label, self._began = "", math.inf
            settings = {
                "call": self._finding.evidence and self._finding.evidence.call,
                **request.settings,
                "finding": replace(self._finding, evidence=None, repeats=()),
                "fatal": tuple(fatal),
                "seconds": left,
                "hang_seconds": max(budget * _HANG_SHARE, _SHORTEST_HANG_SECONDS),
            }
            error = self._attempt(
                send, replace(request, kind="explain", settings=settings, on_event=self._event)
            )
            if error is None:
                return
            if not (self._label and isinstance(error, WorkerCrashed | RemoteError)):
                self._keep(with_note(self._finding, f"The trials could not go on: {_first_line(error)}"))
                return
            self._keep(with_note(self._finding, f"A trial {_ending(error)}: {self._label}"))
            fatal.append(self._label)
            left -= max(time.monotonic() - self._began, 0)  # Starting a worker does not count.
        self._keep(with_note(self._finding, "The trials were given up there."))

    def _attempt(self, send: Callable[[Request], RequestFuture], request: Request) -> Exception | None:
        try:
            future = send(request)
        except Exception as error:  # Such as a custom op that cannot be pickled.
            return error
        try:
            self._event(future.result())
        except OpscopeError as error:
            return error
        except KeyboardInterrupt:
            future.cancel()  # No more events come once it returns.
            self._keep(with_note(self._finding, "The trials were interrupted."))
            raise
        return None

    def _event(self, event: Any) -> None:
        if isinstance(event, str):
            self._label = event
            self._keep(self._finding)
        else:
            self._began = min(self._began, time.monotonic())
            self._keep(replace(self._finding, explanation=revived(event)))

    def _keep(self, finding: Finding) -> None:
        self._finding = finding
        self._take(finding)


def _ending(error: WorkerCrashed | RemoteError) -> str:
    if isinstance(error, RemoteError):
        return f"failed with {_first_line(error)}"
    if error.signal == TIMEOUT_SIGNAL.name:
        return "hung or took too long, and was stopped"
    return f"crashed its worker ({error.signal})" if error.signal else "ended its worker"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
