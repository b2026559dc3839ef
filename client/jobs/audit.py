"""The client's side of an audit: gathers the worker's updates into a report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from opscope.client.errors import OpscopeError, Refused
from opscope.client.future import RequestFuture
from opscope.client.report.report import Report
from opscope.client.request import Request
from opscope.client.shipping.packing import Named
from opscope.hooks.auditing.results import Evidence, Finding, Outcome, Unchecked, Update, Verdict, Worst
from opscope.hooks.ops.arguments import Constant, Opaque, TensorSlot
from opscope.hooks.ops.call import OpCall
from opscope.hooks.recording.filters import Filters
from opscope.hooks.serialization.decoded import Fields, fields_of

_CLASSES: dict[str, Callable[..., Any]] = {
    kind.__name__: kind
    for kind in (Constant, Evidence, Finding, Opaque, OpCall, TensorSlot, Unchecked, Update, Verdict, Worst)
}


def audit(
    send: Callable[[Request], RequestFuture],
    request: Request,
    filters: Filters,
    *,
    references: Mapping[str, Callable[..., Any] | str],
    on_progress: Callable[[Outcome], None] | None = None,
) -> Report:
    """If the audit fails, its error has the findings so far as `report`."""
    for op, reference in references.items():
        if not isinstance(reference, str) and not callable(reference):
            raise TypeError(
                f"the reference for {op!r} must be a callable or 'module:function', not {reference!r}"
            )
    named = {op: Named(given) if isinstance(given, str) else given for op, given in references.items()}
    gathered = _Gathered(on_progress)
    settings = {"filters": filters.as_dict(), "references": named}
    future = send(replace(request, settings=settings, on_event=gathered.take, on_retry=gathered.clear))
    try:
        devices = future.result()
    except OpscopeError as error:
        error.report = Report(gathered.outcome(future), stopped=str(error).partition("\n")[0])
        raise
    finally:
        future.cancel()  # After Ctrl-C, this frees the device.

    outcome = replace(gathered.outcome(future), last_op="")
    if problem := _why_empty(outcome, filters, devices["wanted"], devices["used"]):
        refusal = Refused(problem)
        refusal.report = Report(outcome, stopped=problem)
        raise refusal
    return Report(outcome)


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


class _Gathered:
    def __init__(self, on_progress: Callable[[Outcome], None] | None) -> None:
        self._on_progress = on_progress
        self.clear()

    def clear(self) -> None:
        self._outcome = Outcome()
        self._findings: dict[int, Finding] = {}
        self._repeats: dict[int, list[Verdict]] = defaultdict(list)

    def take(self, event: Any) -> None:
        update: Update = revived(event)
        outcome = self._outcome
        outcome.verdicts += update.verdicts
        outcome.unchecked += update.unchecked
        outcome.notes += update.notes
        outcome.last_op = update.last_op or outcome.last_op
        for number, verdict in update.repeats:
            self._repeats[number].append(verdict)
        if update.standing is not None:
            known = self._findings | update.findings
            self._findings = {number: known[number] for number in update.standing}
            outcome.findings = list(self._findings.values())
        if self._on_progress and update.verdicts:
            self._on_progress(outcome)

    def outcome(self, future: RequestFuture) -> Outcome:
        findings = [replace(found, repeats=tuple(self._repeats[n])) for n, found in self._findings.items()]
        return replace(self._outcome, findings=findings, device=future.info.device if future.info else "")


def _why_empty(outcome: Outcome, filters: Filters, wanted: str, used: list[str]) -> str:
    """Why an audit that ran to its end shows nothing about the device. Empty if it does."""
    if not outcome.verdicts:
        advice = "Check the filters" if filters != Filters() else "Name a target that runs the model"
        return f"nothing was checked: no op was recorded. {advice}."
    if wanted not in used:
        return (
            f"nothing ran on {outcome.device}: the target's tensors were on {', '.join(used)}. "
            "Give it a parameter named `device`, and move its model and inputs there."
        )
    if not outcome.checked:
        reasons = Counter(unchecked.reason for unchecked in outcome.unchecked)
        listed = ", ".join(f"{reason}: {count}" for reason, count in reasons.most_common())
        return f"nothing was checked ({listed}). A custom op needs --reference OP=MODULE:FUNCTION."
    return ""
