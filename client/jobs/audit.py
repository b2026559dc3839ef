"""The client's side of an audit on a worker: gathers its updates into a report."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opscope.client.errors import BrokerLost, OpscopeError, Refused
from opscope.client.future import RequestFuture
from opscope.client.jobs.explain import budget_seconds, explain
from opscope.client.jobs.revival import revived
from opscope.client.report.coverage import why_nothing_was_checked
from opscope.client.report.report import Report
from opscope.client.request import Request
from opscope.client.shipping.packing import Named
from opscope.hooks.auditing.findings_log import OutcomeBuilder, Update
from opscope.hooks.auditing.ranks.merge import merged
from opscope.hooks.auditing.results import Outcome
from opscope.hooks.auditing.user_references import References, check_references
from opscope.hooks.recording.filters import Filters


def audit(
    send: Callable[[Sequence[Request]], RequestFuture],
    send_to: Callable[[str, Request], RequestFuture],
    nproc: int | None,
    request: Request,
    filters: Filters,
    *,
    references: References,
    explains: bool = False,
    on_progress: Callable[[Outcome], None] | None = None,
) -> Report:
    """If the audit fails or is interrupted, the exception has the findings so far as `report`."""
    named = sendable(references)
    if explains:
        budget_seconds()
    builders = [OutcomeBuilder() for _ in range(nproc or 1)]
    watched = next((each for rank, each in enumerate(builders) if filters.keeps_rank(rank)), None)

    def take(builder: OutcomeBuilder, event: Any) -> None:
        update: Update = revived(event)
        builder.apply(update)
        if on_progress and (update.verdicts or update.activity) and builder is watched:
            on_progress(builder.outcome)

    def outcome(failed: int = 0) -> Outcome:
        whole = merged({rank: builder.finish() for rank, builder in enumerate(builders)}, ranked=bool(nproc))
        device = future.info.device if future.info else ""
        return replace(whole, device=device, last_op=builders[failed].outcome.last_op)

    name = os.urandom(8).hex() if explains else ""
    settings = {**request.settings, "filters": filters.as_dict(), "references": named, "explain": name}
    request = replace(request, settings=settings)
    asking = Request("explain", request.target, settings={"audit": name, "references": named})
    future = send([replace(request, on_event=partial(take, each), on_retry=each.clear) for each in builders])
    explain_findings = partial(_explain_findings, send_to, asking, future, on_progress)
    try:
        misplaced = max(future.result()) if nproc else future.result()
    except (OpscopeError, KeyboardInterrupt) as error:
        future.cancel()  # No more updates come once it returns.
        stopped = str(error).partition("\n")[0] or "interrupted"
        so_far = outcome(getattr(error, "rank", None) or 0)
        error.report = Report(so_far, stopped=stopped)  # type: ignore[union-attr]
        if not isinstance(error, KeyboardInterrupt | BrokerLost):
            explain_findings(so_far, error.report)
        raise

    whole = replace(outcome(), last_op="")
    if problem := _why_empty(whole, filters, misplaced):
        failure = OpscopeError(problem) if whole.lost else Refused(problem)
        failure.report = Report(whole, stopped=problem)
        raise failure
    report = Report(whole)
    explain_findings(whole, report)
    return report


def _explain_findings(
    send_to: Callable[[str, Request], RequestFuture],
    request: Request,
    run: RequestFuture,
    on_progress: Callable[[Outcome], None] | None,
    outcome: Outcome,
    report: Report,
) -> None:
    """Each on the device that found it. The report shares the findings, so an interrupt loses nothing."""
    try:
        for position, finding in enumerate(outcome.findings):
            info = run.ranks[finding.rank] if run.ranks and finding.rank else run.info
            if finding.explanation and info:
                if on_progress:
                    on_progress(replace(outcome, activity=f"explaining {finding.record}"))
                keep = partial(outcome.findings.__setitem__, position)
                explain(finding, partial(send_to, f"{info.host}/{info.device}"), request, keep)
    except KeyboardInterrupt as interrupt:
        interrupt.report = report  # type: ignore[attr-defined]
        raise


def sendable(references: References) -> dict[str, Any]:
    check_references(references)
    return {op: Named(given) if isinstance(given, str) else given for op, given in references.items()}


def _why_empty(outcome: Outcome, filters: Filters, misplaced: str) -> str:
    """Why an audit that ran to its end shows nothing about the device. Empty if it does."""
    if misplaced and (outcome.checked or not outcome.unseen):
        return misplaced
    return "" if outcome.checked else why_nothing_was_checked(outcome, filters)
