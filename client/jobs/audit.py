"""The client's side of an audit on a worker: gathers its updates into a report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opscope.client.errors import OpscopeError, Refused
from opscope.client.future import RequestFuture
from opscope.client.report.coverage import why_nothing_was_checked
from opscope.client.report.report import Report
from opscope.client.request import Request
from opscope.client.shipping.packing import Named
from opscope.hooks.auditing.digests import Contribution, Digest, Piece, Snapshot
from opscope.hooks.auditing.findings_log import OutcomeBuilder, Update
from opscope.hooks.auditing.ranks.merge import merged
from opscope.hooks.auditing.results import Evidence, Finding, Outcome, Unchecked, Verdict, Worst
from opscope.hooks.auditing.user_references import References, check_references
from opscope.hooks.ops.arguments import Constant, Opaque, TensorSlot
from opscope.hooks.ops.call import OpCall
from opscope.hooks.recording.filters import Filters
from opscope.hooks.serialization.decoded import Fields, fields_of

_CLASSES: dict[str, Callable[..., Any]] = {
    kind.__name__: kind
    for kind in (
        Constant,
        Evidence,
        Finding,
        Opaque,
        OpCall,
        TensorSlot,
        Unchecked,
        Update,
        Verdict,
        Worst,
        Contribution,
        Digest,
        Outcome,
        Piece,
        Snapshot,
    )
}


def audit(
    send: Callable[[Sequence[Request]], RequestFuture],
    nproc: int | None,
    request: Request,
    filters: Filters,
    *,
    references: References,
    on_progress: Callable[[Outcome], None] | None = None,
) -> Report:
    """If the audit fails or is interrupted, the exception has the findings so far as `report`."""
    check_references(references)
    named = {op: Named(given) if isinstance(given, str) else given for op, given in references.items()}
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

    request = replace(
        request, settings={**request.settings, "filters": filters.as_dict(), "references": named}
    )
    future = send([replace(request, on_event=partial(take, each), on_retry=each.clear) for each in builders])
    try:
        misplaced = max(future.result()) if nproc else future.result()
    except (OpscopeError, KeyboardInterrupt) as error:
        future.cancel()  # No more updates come once it returns.
        stopped = str(error).partition("\n")[0] or "interrupted"
        error.report = Report(outcome(getattr(error, "rank", None) or 0), stopped=stopped)  # type: ignore[union-attr]
        raise

    whole = replace(outcome(), last_op="")
    if problem := _why_empty(whole, filters, misplaced):
        failure = OpscopeError(problem) if whole.lost else Refused(problem)
        failure.report = Report(whole, stopped=problem)
        raise failure
    return Report(whole)


def revived(value: Any) -> Any:
    """A decoded value, with the stand-ins for findings and their parts turned back into those."""
    if isinstance(value, Fields):
        name, fields = fields_of(value)
        return _CLASSES[name](**revived(fields))
    if type(value) in (list, tuple):
        return type(value)(map(revived, value))
    if isinstance(value, slice):
        return slice(*revived((value.start, value.stop, value.step)))
    return {key: revived(item) for key, item in value.items()} if isinstance(value, dict) else value


def _why_empty(outcome: Outcome, filters: Filters, misplaced: str) -> str:
    """Why an audit that ran to its end shows nothing about the device. Empty if it does."""
    if misplaced and (outcome.checked or not outcome.unseen):
        return misplaced
    return "" if outcome.checked else why_nothing_was_checked(outcome, filters)
