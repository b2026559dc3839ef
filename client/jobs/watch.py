"""The client's side of a watch on a worker: keeps each rank's latest word, and makes a report of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from opscope.client.errors import OpscopeError
from opscope.client.future import RequestFuture
from opscope.client.jobs.audit import sendable
from opscope.client.jobs.revival import revived
from opscope.client.report.watch_report import WatchReport
from opscope.client.request import Request, Target
from opscope.hooks.auditing.ranks.merge import merged
from opscope.hooks.auditing.results import Finding, Outcome
from opscope.hooks.auditing.user_references import References
from opscope.hooks.watching.log import Course
from opscope.hooks.watching.options import Options


def watch(
    send: Callable[[Sequence[Request]], RequestFuture],
    nproc: int | None,
    target: Target,
    options: Options,
    references: References,
    on_findings: Callable[[Sequence[Finding], WatchReport], None],
) -> WatchReport:
    """If the run fails or is interrupted, the exception has the findings so far as `report`."""
    latest = [(Outcome(), Course()) for _ in range(nproc or 1)]

    def take(rank: int, event: Any) -> None:
        outcome, course, new = revived(event)
        latest[rank] = outcome, Course(**course)
        if new:
            on_findings(new, report("the watch is still running"))

    def report(stopped: str = "") -> WatchReport:
        whole = merged({rank: outcome for rank, (outcome, _) in enumerate(latest)}, ranked=bool(nproc))
        halted = next((course.halted for _, course in latest if course.halted), "")
        return WatchReport(whole, replace(latest[0][1], halted=halted), stopped)

    request = Request(
        "watch", target, settings={"options": asdict(options), "references": sendable(references)}
    )
    future = send([replace(request, on_event=partial(take, rank)) for rank in range(len(latest))])
    try:
        future.result()
    except (OpscopeError, KeyboardInterrupt) as error:
        future.cancel()  # No more events come once it returns.
        if isinstance(error, OpscopeError) and any(course.halted for _, course in latest):
            return report()  # A rank that halts alone takes its peers down.
        error.report = report(str(error).partition("\n")[0] or "interrupted")  # type: ignore[union-attr]
        raise
    return report()
